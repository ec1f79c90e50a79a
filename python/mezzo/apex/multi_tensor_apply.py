"""`apex.multi_tensor_apply` as it is in an apex without kernels. Scripts import it unused."""

from typing import TYPE_CHECKING, NoReturn

from mezzo.apex import _missing

__all__ = ["multi_tensor_applier"]


class _Applier:
    available = False

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(_missing.message("apex.multi_tensor_apply.MultiTensorApply"))


multi_tensor_applier = _Applier()

if not TYPE_CHECKING:
    __getattr__ = _missing.refuser("apex.multi_tensor_apply")
