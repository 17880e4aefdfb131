ConfusionMatrixDisplay.from_estimator(forest, test, test_digits, cmap="Blues", colorbar=False);
