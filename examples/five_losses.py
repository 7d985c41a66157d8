"""Five losses agree on clean classes. Far rows sway the square, and wrong ones the exponential."""

import warnings

import matplotlib.pyplot as plt
import numpy as np

import shrinkage

LOSSES = {
    "hinge": lambda z: np.maximum(1 - z, 0),
    "logistic": lambda z: np.log1p(np.exp(-z)),
    "exponential": lambda z: np.exp(-z),
    "square": lambda z: (1 - z) ** 2,
    "perceptron": lambda z: np.maximum(-z, 0),
}

# The perceptron rightly warns that no line separates the rows once some are mislabelled.
warnings.filterwarnings("ignore", "The rule did not separate")

rng = np.random.default_rng(0)
labels = rng.choice([-1, 1], 5200)
points = rng.normal(size=(5200, 2)) * [0.6, 1.5] + np.outer(labels, [1.8, 0])
X, y, X_new, y_new = points[:200], labels[:200], points[200:], labels[200:]
cases = {
    "Clean": (X, y),
    "Far rows": (np.r_[X, rng.normal([15, -4], 0.5, (40, 2))], np.r_[y, [1] * 40]),
    "Wrong rows": (np.r_[X, rng.normal([7, 5], 0.3, (2, 2))], np.r_[y, [-1] * 2]),
}

figure, axes = plt.subplots(2, 2, figsize=(9, 7), layout="constrained")
losses, *panels = axes.flat
margins, heights = np.linspace(-2, 3, 200), np.array([-7, 7])
for name, loss in LOSSES.items():
    losses.plot(margins, loss(margins), label=name)
losses.set(xlabel="Margin: the label times the decision", ylabel="Loss", ylim=(-0.1, 4))
losses.legend()

errors = {}
for (case, (rows, classes)), ax in zip(cases.items(), panels, strict=True):
    ax.scatter(*rows.T, c=classes, s=12, cmap="gray", edgecolors="black", linewidths=0.5)
    for name in LOSSES:
        model = shrinkage.MarginClassifier(name, alpha=0.1).fit(rows, classes)
        errors[case, name] = 1 - model.score(X_new, y_new)
        (across, up), intercept = model.coef_[0], model.intercept_[0]
        ax.plot(-(up * heights + intercept) / across, heights)
    ax.set(title=case, ylim=heights)
    print(f"{case:>10}, errors:", ", ".join(f"{name} {errors[case, name]:.1%}" for name in LOSSES))
figure.savefig("five_losses.png")
