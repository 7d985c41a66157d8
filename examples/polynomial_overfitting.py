"""A polynomial of degree 18 chases the noise in 25 points. A penalty stops it, at that degree."""

import matplotlib.pyplot as plt
import numpy as np

import shrinkage

rng = np.random.default_rng(0)
x, grid = np.linspace(0, 1, 25), np.linspace(0, 1, 400)
truth = np.sin(2 * np.pi * grid)
y = np.sin(2 * np.pi * x) + rng.normal(0, 0.3, len(x))

models = {
    "No penalty": shrinkage.PolynomialRegression(degree=18, alpha=0),
    "Chosen penalty": shrinkage.PolynomialRegression(degree=18),
}
figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
left.plot(x, y, "k.", label="Data")
left.plot(grid, truth, "k:", label="Truth")

seen, unseen = {}, {}
for name, model in models.items():
    curve = model.fit(x[:, None], y).predict(grid[:, None])
    seen[name] = np.sqrt(np.mean((model.predict(x[:, None]) - y) ** 2))
    unseen[name] = np.sqrt(np.mean((curve - truth) ** 2))
    print(
        f"{name} (alpha {model.alpha_:.2g}): misses the data by {seen[name]:.2f}, "
        f"and the true curve by {unseen[name]:.2f}"
    )
    left.plot(grid, curve, label=name)

left.set(xlabel="x", ylabel="y", ylim=(-2, 2))
left.legend(loc="lower left", ncols=2)
shrinkage.plot.path(models["Chosen penalty"], ax=right)
figure.savefig("polynomial_overfitting.png")
