pixels, digits = load_digits(return_X_y=True)

figure, axes = plt.subplots(2, 10, figsize=(8, 1.8))
for axis, image in zip(axes.flat, pixels):
    axis.imshow(image.reshape(8, 8), cmap="Greys")
    axis.set_axis_off()
