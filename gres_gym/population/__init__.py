"""A generation's perturbed members, and the bank that runs them in one batched pass (MMP)."""
