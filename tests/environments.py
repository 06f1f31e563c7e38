"""Environments and their rewards, in a module that a worker imports without torch."""

import asyncio
import os
import random
import sqlite3
import time
import uuid
from pathlib import Path


class Shop:
    """Leaves a file in `folder` for as long as it is open."""

    def __init__(self, folder, budget=10):
        self.budget = budget
        self.cart = []
        self.receipt = Path(folder, uuid.uuid4().hex)
        self.receipt.touch()

    def buy(self, item: str):
        """Put an item in the cart."""
        match item:
            case "exit":
                os._exit(1)
            case "sleep":
                time.sleep(1000)
            case "spin":
                sum(range(10**14))  # in C, where no signal's handler runs
        self.cart.append(item)
        return self.cart

    async def look(self):
        """List the cart."""
        await asyncio.sleep(0.01)
        return self.cart

    def _check_out(self, fee=0):
        if not self.cart:
            raise LookupError("the cart is empty")
        return {"left": self.budget - len(self.cart) - fee}

    def close(self):
        self.receipt.unlink()


def cart(environment):
    return {"score": len(environment.cart), "items": " ".join(environment.cart), "pid": os.getpid()}


class Ledger:
    """It cannot be pickled, and draws from the global generator."""

    def __init__(self):
        self.database = sqlite3.connect(":memory:")
        self.database.execute("create table draws (value)")

    def draw(self, how: str = "seeded"):
        if how == "exit":
            time.sleep(0.5)  # for the others to have made their first calls
            os._exit(1)
        value = random.random() if how == "seeded" else uuid.uuid4().hex
        self.database.execute("insert into draws values (?)", [value])
        return value


def draws(environment):
    values = environment.database.execute("select value from draws").fetchall()
    return {"score": len(values), "values": " ".join(str(value) for [value] in values)}
