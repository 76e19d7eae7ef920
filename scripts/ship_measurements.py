"""Turns the output of `attention-pack bench --json` into the measurements that `auto` ships with."""

from __future__ import annotations

import argparse
import json
import runpy
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def main() -> None:
    runpy.run_path(str(ROOT / "__main__.py"))["load_package"]()
    from attention_pack.attention_backends.auto import measurements
    from attention_pack.system import gpu, state, text
    from attention_pack.system.errors import UserError

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("arch", help="the GPU that the reports were made on, such as sm90 or gfx1100")
    parser.add_argument("reports", nargs="+", type=Path, help="where two measure one bucket, the first counts")
    parser.add_argument("--folder", type=Path, default=measurements.SHIPPED_FOLDER)
    args = parser.parse_args()
    try:
        path = args.folder / f"{gpu.named(args.arch).arch}.json"
        document = measurements.from_reports([json.loads(text.read_text(report)) for report in args.reports])
    except UserError as error:
        parser.error(str(error))
    except state.DAMAGE as error:
        parser.error(f"that is not the output of `attention-pack bench --json` ({type(error).__name__}: {error})")
    timings = ",\n".join(f"  {json.dumps(timing)}" for timing in document.pop("timings"))
    path.parent.mkdir(parents=True, exist_ok=True)
    state.write_atomically(path, f'{json.dumps(document)[:-1]}, "timings": [\n{timings}\n]}}\n')
    print(f"Wrote {path}")


if __name__ == "__main__":
    main()
