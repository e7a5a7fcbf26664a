_selected = []


def set_device(device):
    _selected.append(device)


def current_device():
    return _selected[-1] if _selected else 0


def synchronize(device=None):
    pass


def get_cann_version(module="CANN"):
    return {"CANN": "9.1.0", "DRIVER": "25.2.0"}[module]
