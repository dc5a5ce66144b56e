custom_imports = dict(imports=["mmopt_plugin"])

seed = 0
