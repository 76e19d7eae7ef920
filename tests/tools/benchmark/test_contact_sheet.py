import torch

from attention_pack.tools.benchmark.contact_sheet import CELL, GAP, LINE, contact_sheet
from attention_pack.tools.benchmark.report import Case
from attention_pack.tools.harness.row import Row


def test_each_card_has_its_label_its_image_and_a_map_of_where_it_differs():
    grey = torch.full((20, 40, 3), 0.4)
    spoilt = grey.clone()
    spoilt[:, 20:] = torch.nan
    case = Case("", "", [Row("fa2_triton", "full", seconds=1), Row("sdpa", "full", seconds=2)])

    (sheet,) = contact_sheet(case, {"fa2_triton": spoilt, "sdpa": grey})

    def brightness(card, side, top):
        return round(sheet[top + CELL // 4, GAP + card * (CELL + GAP) + side * CELL // 2 + CELL // 4, 0].item(), 2)

    images, maps = GAP + 2 * LINE, GAP + 3 * LINE + CELL // 2
    assert [brightness(card, side, images) for card in (0, 1) for side in (0, 1)] == [0.4, 0.4, 0.4, 0]
    assert [brightness(1, side, maps) for side in (0, 1)] == [0, 1]
    assert sheet[GAP : GAP + LINE, GAP : GAP + CELL].max() > 0.8
