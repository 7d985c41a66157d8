"""What the summary and the report say of a classifier's ranking, threshold and costs."""

from functools import partial

from shrinkage._report.page import Figure, Section, number, percent
from shrinkage._tabular.costs import threshold_for
from shrinkage._tabular.metrics import Metrics
from shrinkage._tabular.model import TableModel
from shrinkage._tabular.prediction import costs_of, ensemble_of
from shrinkage.plot._thresholds import draw_cost_curve, draw_precision_recall, draw_roc

# Chosen to keep the summary short.
_MOST_COSTS = 6


def class_error_sentences(model: TableModel, metrics: Metrics, opening: str) -> list[str]:
    errors = metrics.errors[0]
    wrong = (
        f"{percent(errors['error_rate'])} get the wrong class, against "
        f"{percent(errors['constant_error_rate'])} for always guessing the most common."
    )
    lines = [f"{opening}: {wrong}"]
    if "cost" in errors:  # It leads, since the model trades dear mistakes for more cheap ones.
        cost = (
            f"{opening}: mistakes cost {number(errors['cost'])} a row, against "
            f"{number(errors['constant_cost'])} for the best fixed guess."
        )
        lines = [cost, wrong]
    loss = (
        f"Log loss is {number(errors['log_loss'])} ({number(errors['constant_log_loss'])} for the "
        "classes' shares alone)."
    )
    if "auc" not in errors:
        return [*lines, loss]
    first, *others = metrics.curves
    which = "Over the classes" if others else f"For {model.classes_[first.label]}"
    ranking = (
        f"{which}, AUC is {errors['auc']:.3f} (0.5 by chance) and average precision is "
        f"{number(errors['average_precision'])} "
        f"({number(errors['constant_average_precision'])} by chance)."
    )
    return [*lines, f"{ranking} {loss}"]


def decision_sentences(model: TableModel) -> list[str]:
    """How costs move the decisions, if there are any."""
    if (costs := costs_of(model)) is None:
        return []
    dearest = sorted(zip(model.classes_, costs, strict=True), key=lambda pair: -pair[1])
    each = ", ".join(f"{number(cost)} for {name}" for name, cost in dearest[:_MOST_COSTS])
    opening = f"A miss costs {each}{' and so on' * (len(costs) > _MOST_COSTS)}"
    if len(costs) > 2:
        return [f"{opening}. Each row gets the class of least expected cost."]
    curves = ensemble_of(model).validation.metrics.curves
    at = curves[0].label if curves else 1
    return [
        f"{opening}, so {model.classes_[at]} is predicted where its probability is above "
        f"{percent(threshold_for(at, costs))}."
    ]


def threshold_sections(model: TableModel, metrics: Metrics) -> list[Section]:
    if not metrics.curves:
        return []
    classes, costs = model.classes_, costs_of(model)
    name = classes[metrics.curves[0].label] if len(classes) == 2 else "a class"
    text = (
        f"A row can be taken for {name} once its probability is above some threshold. A lower "
        "threshold finds more of those rows (recall), and raises more false alarms."
    )
    roc = (
        "The ROC curve: the share of those rows that is found, against the share of the other rows "
        "that is wrongly taken. The area under it is the AUC."
    )
    precision = (
        "Precision is the share of the rows taken that are right. The area under this curve is the "
        "average precision."
    )
    figures = [
        Figure(roc, partial(draw_roc, classes, metrics)),
        Figure(precision, partial(draw_precision_recall, classes, metrics)),
    ]
    if len(classes) == 2:
        caption = (
            "What the mistakes would come to at each threshold. The model's own follows from the "
            "costs, and is near the lowest point if the probabilities can be trusted."
        )
        caption += " Here every mistake costs the same." * (costs is None)
        figures.append(Figure(caption, partial(draw_cost_curve, classes, metrics, costs)))
    return [Section("Choosing a threshold", text, figures)]
