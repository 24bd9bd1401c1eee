"""The backend that decodes with Triton kernels. Nothing else imports Triton."""


def launch(warps: int) -> dict[str, int]:
    """The kernels' loops are too short to gain from pipelining. Triton's default for fusion varies by version."""
    return {"num_warps": warps, "num_stages": 1, "enable_fp_fusion": True}
