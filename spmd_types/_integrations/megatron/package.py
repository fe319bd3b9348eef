"""The release of Megatron whose parts the other files here name."""

from typing import Final

from .. import sdk

megatron: Final = sdk.Integration("megatron.core", tested_with="0.16.1")
