"""Values that pass between Python cells and kernels that are not ours."""

OFFER = "strata_offer"
"""The type of the message that carries one, or says why it cannot go."""
