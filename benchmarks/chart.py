"""Draws the README's chart."""

from pathlib import Path

from matplotlib.figure import Figure

_PEERS = {"Flax": "#4477aa", "PyTorch": "#ee7733", "oneDNN": "#228833"}


def draw_chart(results: dict[str, dict[str, dict[str, float]]], path: Path) -> None:
    """`results` maps a dtype to each shape's ratios for forward + backward."""
    figure = Figure(figsize=(10, 4.4), layout="constrained")
    figure.suptitle("Forward + backward on CPU: how many times faster than each peer")
    panels = figure.subplots(1, len(results), sharex=True, sharey=True, squeeze=False)[0]
    for panel, (dtype, cases) in zip(panels, results.items(), strict=True):
        peers = [peer for peer in _PEERS if any(peer in row for row in cases.values())]
        height = 0.8 / len(peers)
        for index, peer in enumerate(peers):
            ratios = [row.get(peer, 0) for row in cases.values()]
            positions = [row + height * (index + 0.5) - 0.4 for row in range(len(cases))]
            bars = panel.barh(positions, ratios, height, color=_PEERS[peer], label=peer)
            panel.bar_label(
                bars, fmt=lambda ratio: f"{ratio:.1f}" if ratio else "", padding=2, size=8
            )
        panel.set_yticks(range(len(cases)), list(cases))
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set_title(dtype)
        panel.margins(x=0.08)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    panels[0].set_ylabel("rows x features")
    panels[0].legend(frameon=False, loc="upper right")
    figure.savefig(path, dpi=110)
