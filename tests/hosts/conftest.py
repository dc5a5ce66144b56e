from mmengine_globals import isolated_globals  # noqa: F401 (an autouse fixture)
