"""Values that pass between Python cells and kernels that are not ours."""

OFFER = "strata_offer"
"""The type of the message that carries one value, or says why it cannot be sent."""
