# @live
points = slider(10, 200, step=10, default=60)
noise = slider(0, 1, step=0.05, default=0.2)
