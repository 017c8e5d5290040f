"""Stands last on the path beside the Poplar SDK, to say that its addons are a separate install."""

raise ModuleNotFoundError(
    "The Poplar SDK is enabled, but popxl_addons is not installed: it is not part of the SDK. "
    "Install Graphcore's popxl-addons from the branch for your SDK's release, as docs/pods.md "
    "describes. To run without the SDK instead, start Python with `python -m popxl_torch`.",
    name="popxl_addons",
)
