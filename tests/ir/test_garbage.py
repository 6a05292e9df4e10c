import weakref

from whale.ir.garbage import without_collection


class Table:
    def __init__(self):
        self.itself, self.cells = self, [float(number) for number in range(400_000)]


def test_the_cycles_of_earlier_searches_do_not_pile_up():
    made = []
    for _ in range(12):
        with without_collection(leaves_garbage=True):
            made.append(weakref.ref(Table()))
    assert sum(table() is not None for table in made) <= 5
