"""One file for each GPU driver: how to find its cards, read them, find their holders and mask them."""

from vrammon.machine.drivers.amd import Amd
from vrammon.machine.drivers.driver import Driver
from vrammon.machine.drivers.intel import Intel
from vrammon.machine.drivers.nvidia import Nvidia

DRIVERS: dict[str, type[Driver]] = {driver.vendor: driver for driver in (Amd, Nvidia, Intel)}
