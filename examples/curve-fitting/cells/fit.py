# @per_variant
scale, error = fit(feature)
print(f"scale {scale:.2f}, error {error:.3f}")
