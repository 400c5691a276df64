"""Gives a new Python the card before it runs anything else. See `Card.environment`."""

import os

from tests.card import VARIABLE, Card
from tests.card.start import start

_sm, _kernels = os.environ[VARIABLE].split()
start(Card(int(_sm), _kernels))
