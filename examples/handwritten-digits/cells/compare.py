def recall(model):
    return recall_score(test_digits, model.predict(test), average=None).round(3)


pd.DataFrame({"forest": recall(forest), "boosting": recall(boosting)}).rename_axis("digit")
