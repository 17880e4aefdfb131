test_share = 0.3
train, test, train_digits, test_digits = train_test_split(
    pixels, digits, test_size=test_share, random_state=0
)
print(f"{len(train)} images to learn from, {len(test)} to test on")
