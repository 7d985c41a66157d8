"""A linear network with weight decay descends to the optimum of a convex problem, of low rank."""

import matplotlib.pyplot as plt
import numpy as np

import shrinkage

# Eight targets that depend on three hidden factors.
rng = np.random.default_rng(0)
X = rng.normal(size=(200, 10))
Y = X @ rng.normal(size=(10, 3)) @ rng.normal(size=(3, 8)) / 3 + rng.normal(size=(200, 8))
alpha, rate = 100.0, 2e-4

convex = shrinkage.LowRankRegression(alpha, fit_intercept=False).fit(X, Y)
bound = convex.certificate_.lower_bound

# Plain gradient descent on eight hidden units. Nothing here asks for a low rank.
first, second = rng.normal(0, 0.3, (10, 8)), rng.normal(0, 0.3, (8, 8))
objectives = []
for _ in range(600):
    residuals = X @ first @ second - Y
    objectives.append(np.sum(residuals**2) / 2 + alpha / 2 * (np.sum(first**2) + np.sum(second**2)))
    gradient = X.T @ residuals
    first, second = (
        first - rate * (gradient @ second.T + alpha * first),
        second - rate * (first.T @ gradient + alpha * second),
    )

network = first @ second
rank = np.linalg.matrix_rank(network, tol=1e-2)
print(f"The network:       objective {objectives[-1]:.3f}, rank {rank}")
print(f"LowRankRegression: objective {convex.certificate_.objective:.3f}, rank {convex.rank_}")
print(f"Its certificate:   no network of any width goes below {bound:.3f}")

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
left.semilogy(np.array(objectives) - bound)
left.set(xlabel="Steps", ylabel="Objective, less the certified bound")
numbers = np.arange(1, 9)
plain = shrinkage.Ridge(alpha=0, fit_intercept=False).fit(X, Y)
right.bar(numbers, np.linalg.svdvals(plain.coef_), color="lightgrey", label="Least squares")
right.bar(numbers, np.linalg.svdvals(convex.coef_), 0.5, label="Nuclear norm")
right.plot(numbers, np.linalg.svdvals(network), "ko", clip_on=False, label="Weight decay")
right.set(xlabel="Direction", ylabel="Singular value of the weights")
right.legend()
figure.savefig("weight_decay.png")
