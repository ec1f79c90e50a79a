"""Draws the table of training_step.py."""

from matplotlib.figure import Figure

COLOURS = {"O1 bf16": "#9ecae1", "O2 bf16": "#2171b5", "O3 bf16": "#08306b"}
PEER_COLOURS = ["#bdbdbd", "#737373"]


def _draw_bars(axes, results, colours, field, label):
    width = 0.8 / len(colours)
    for i, (recipe, colour) in enumerate(colours.items()):
        places = [case + (i + 0.5) * width - 0.4 for case in range(len(results))]
        values = [getattr(ratios[recipe], field) for ratios in results.values()]
        axes.bar(places, values, width, color=colour, label=recipe)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_ylabel(label)
    axes.spines[["top", "right"]].set_visible(False)


def draw(results, peer, title, path):
    """`results` maps each (model, scale) to the ratios of each recipe."""
    recipes = next(iter(results.values()))
    tuned = [name for name in recipes if name.startswith(("tuned", "compiled"))]
    colours = dict(zip(tuned, PEER_COLOURS, strict=False))
    colours |= {name: colour for name, colour in COLOURS.items() if name in recipes}
    figure = Figure(figsize=(9, 5), dpi=100, layout="constrained")
    speed, memory = figure.subplots(2, sharex=True)
    _draw_bars(speed, results, colours, "to_stock", f"speed / {peer}\n(higher is better)")
    _draw_bars(memory, results, colours, "memory", f"peak memory / {peer}\n(lower is better)")
    memory.set_xticks(range(len(results)), [f"{model}\n{scale}x batch" for model, scale in results])
    speed.set_title(title, fontsize=10)
    figure.legend(*speed.get_legend_handles_labels(), loc="outside lower center", ncols=5)
    figure.savefig(path, metadata={"Software": None})
