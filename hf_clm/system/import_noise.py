"""Where torchao is installed, importing transformers prints warnings about kernels that nothing here uses."""

import logging


def silence() -> None:
    for logger, fragment in (("torchao", "Failed to load"), ("torch.utils._pytree", "is an Enum subclass")):
        logging.getLogger(logger).addFilter(lambda record, text=fragment: text not in record.getMessage())  # type: ignore[misc]
