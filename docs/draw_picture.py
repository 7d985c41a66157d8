"""Draws the README's picture: `python docs/draw_picture.py`."""

from pathlib import Path

from matplotlib.figure import Figure
from sklearn.datasets import load_wine

import shrinkage
from shrinkage import plot

X, codes = load_wine(return_X_y=True, as_frame=True)
y = codes.map(dict(enumerate("ABC"))).rename("cultivar")
model = shrinkage.TableClassifier().fit(X, y)

figure = Figure(figsize=(11, 3.1), layout="constrained")
left, middle, right = figure.subplots(1, 3, width_ratios=[3, 4, 5])
plot.confusion(model, left)
plot.effect(model, X, int(model.feature_importances_.argmax()), middle)
plot.feature_heat_map(X, y, right)
figure.savefig(Path(__file__).with_name("figures.png"), dpi=110, metadata={"Software": None})
