forest = RandomForestClassifier(300, random_state=0).fit(train, train_digits)
print(f"Forest: {forest.score(test, test_digits):.1%} right")
