boosting = GradientBoostingClassifier(n_estimators=15, random_state=0).fit(train, train_digits)
print(f"Boosting: {boosting.score(test, test_digits):.1%} right")
