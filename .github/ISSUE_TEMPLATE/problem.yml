name: Something does not work
description: An error, a wrong or black image, a slow run or a failed build
body:
  - type: textarea
    id: what
    attributes:
      label: What happened
      description: Name the model, the image or video size, and the backend that you chose.
    validations:
      required: true
  - type: textarea
    id: doctor
    attributes:
      label: The doctor's report
      description: >-
        Add the Attention Doctor node, run it and press "Copy report". If ComfyUI does not start, run
        `python custom_nodes/<the pack's folder> doctor` with ComfyUI's own Python. The report hides user names.
      render: text
    validations:
      required: true
  - type: textarea
    id: log
    attributes:
      label: The error from ComfyUI's log, or from the build's
      description: >-
        `doctor --log FILE` may already know it. A raw log shows your user name in its paths, so look before you paste.
      render: text
