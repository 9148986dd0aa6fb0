"""All the data of a run: its clients, and its held-out sets."""

from operator import is_not

from fewsync.adapters.examples import Examples, Reader, TensorExamples, fingerprint
from fewsync.core.errors import InputError
from fewsync.simulation.client_models import read_tests
from fewsync.simulation.loads import Loads, Role, sampled_checksum, watched
from fewsync.simulation.options import Arguments, Options
from fewsync.simulation.population import Population

_LAZY_CLIENTS_COMPARED, _ROWS_COMPARED = 64, 4096
"""How many lazy clients and `Dataset` rows are sampled to check that all ranks have the same data.

Tensors are compared in full.
"""


class RunData:
    """Reads the clients and the held-out sets, and tells whether they have changed since."""

    def __init__(self, arguments: Arguments, options: Options, read: Reader) -> None:
        self.loads = loads = None if arguments.checkpoint is None else Loads()
        self.population = population = Population(arguments.clients, options, read, loads)
        given = {"validation": arguments.validation, "test": arguments.test}
        self.splits = {
            name: watched(loads, read(data, f"the {name} set", is_scored=True), Role[name.upper()])
            for name, data in given.items()
            if data is not None
        }
        for name, examples in self.splits.items():
            if not examples.size:
                raise InputError(f"The {name} set is empty.")
        if options.patience is not None and "validation" not in self.splits:
            raise InputError("Early stopping needs a validation set; the test set never drives it.")
        own = arguments.client_test
        tests = {} if own is None else read_tests(own, population.count, read)
        self.client_tests = {i: watched(loads, t, Role.CLIENT_TEST, i) for i, t in tests.items()}

        self._clients = clients = arguments.clients
        self._listed = list(clients) if isinstance(clients, list) else None
        plain = (each for each in population.loaded or () if isinstance(each, TensorExamples))
        tensors = (x for each in plain for x in each.whole.tensors if not x.is_inference())
        self._versions = [(x, x._version) for x in tensors]

    def has_changed_in_place(self) -> bool:
        """Returns whether anything has written to the clients' tensors since they were read."""
        return any(x._version != was for x, was in self._versions)

    def check_clients_kept(self) -> None:
        """Raises `InputError` if a callback has changed the list of clients.

        The list is read only once, so the change could not take effect.
        """
        listed = self._listed
        if listed and (
            len(listed) != len(self._clients) or any(map(is_not, listed, self._clients))
        ):
            raise InputError(
                "A callback changed the list of clients, which is read only once. For data that "
                "changes during a run, pass collections.UserList(clients), whose items are read "
                "each time that they train."
            )

    def identity(self) -> dict[str, object]:
        """Returns the batching and the checksums that must stay the same on resuming."""
        data, tests = [*self.population.inspected, *self.splits.values()], self.client_tests
        return {
            "batch_size": data[0].batching.batch_size,  # A DataLoader may have set these.
            "drop_last": data[0].batching.drop_last,
            "the data": fingerprint(data),
            "the clients' test data": fingerprint(tests.values()) if tests else None,
        }

    def sampled_checksums(self) -> dict[str, int]:
        """Returns quick checksums, by which ranks tell whether they have the same data."""
        population = self.population
        spread = range(0, population.count, -(-population.count // _LAZY_CLIENTS_COMPARED))
        clients = population.loaded or [population.load(index) for index in spread]
        return {
            "the checksum of the clients' data": sampled_checksum(clients, _ROWS_COMPARED),
            "the checksum of client_test": sampled_checksum(
                self.client_tests.values(), _ROWS_COMPARED
            ),
        }

    def open_set(self, role: Role, number: int) -> Examples:
        """Returns the set of examples that a `Load` with this `role` and `number` refers to."""
        if role is Role.CLIENT:
            return self.population.load(number)
        return (
            self.client_tests[number]
            if role is Role.CLIENT_TEST
            else self.splits[role.name.lower()]
        )
