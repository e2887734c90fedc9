import subprocess
import sys
from dataclasses import replace

import plotly.graph_objects as go
import pytest

import hitmill


def test_each_plot_is_also_a_plotly_figure(radiograph):
    report = radiograph.plot()
    assert list(report) == ["hit_map", "centroid_map", "size", "charge", "rate", "tof", "delay", "view"]
    assert all(isinstance(figure, go.Figure) for figure in report.values())
    assert report["size"].layout.yaxis.type == "log"


def test_event_display_starts_at_requested_position(telescope):
    assert '"place": {"event": "399", "module": "0"}' in telescope.plot(event=399).render_html()
    assert '"place": {"event": "399"' not in telescope.plot().render_html()
    with pytest.raises(hitmill.InputError, match="Unknown position field 'evnt'\\. Use event"):
        telescope.plot(evnt=3)
    with pytest.raises(hitmill.InputError, match="`event` must be an integer, got 'nan'"):
        telescope.plot(event=float("nan"))


def test_result_without_hits_plots_its_clusters(telescope):
    def raise_input_error():
        raise hitmill.InputError("they were not sent from here")

    report = replace(telescope, load_hits=raise_input_error).plot()
    assert list(report) == [
        "centroid_map",
        "size",
        "charge",
        "per_event",
        "by_module",
        "correlation_x",
        "correlation_y",
    ]
    assert "omitted: they were not sent from here" in report.render_html()


def test_service_does_not_import_plotly():
    code = "import sys, hitmill.service.dashboard; assert not {'plotly', 'numba'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
