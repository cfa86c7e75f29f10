"""What nbdist.compat.tqdm assumes about tqdm."""


def test_widget_bars_are_text_bars_on_rank(two_rank_cluster):
    two_rank_cluster.execute("""
        import tqdm.auto, tqdm.notebook, tqdm.std
        assert not any(cls.__module__ == "tqdm.notebook" for cls in tqdm.auto.tqdm.__mro__)
        assert (tqdm.notebook.tqdm, tqdm.notebook.trange) == (tqdm.std.tqdm, tqdm.std.trange)
    """)
