"""`OnDemandWidget` depends on how ipywidgets opens and closes a widget."""

from nbdist.compat.ipywidgets import OnDemandWidget


def test_widget_connects_on_demand_and_again_after_close():
    widget = OnDemandWidget()
    assert widget.comm is None
    first_id = widget.model_id
    widget.close()
    assert widget.comm is None
    assert widget.model_id != first_id
    data, _ = widget._repr_mimebundle_()
    view = data["application/vnd.jupyter.widget-view+json"]
    assert view["model_id"] == widget.model_id
    assert widget.layout.comm
    widget.close()
