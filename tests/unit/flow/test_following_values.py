"""The walk back from an entry, on visits that are written out here and not traced."""

import itertools
import textwrap
from contextlib import contextmanager

from detaudit.flow.chain import LineFlow
from detaudit.flow.pairs import Pairs
from detaudit.flow.picking import unconfirmed_source
from detaudit.terms import Frame
from detaudit.trace.statements import StatementKey
from detaudit.trace.visits import RETURNED, LineVisit, Variable


class Run:
    """Builds the visits of one run. A variable's value is a number, which also serves as its fingerprint."""

    def __init__(self, file):
        self.visits = []
        self._file = file
        self._clock = itertools.count()
        self._callers = [None]

    @contextmanager
    def calling(self, line, *, reads=None, gives=None, then=0, process="main", is_last=False):
        """Visit a line. The visits made inside the block are those of the function that it calls."""
        start = next(self._clock)
        caller = self._callers[-1]
        self._callers.append((0, start))
        yield
        visit = LineVisit(
            id=self._callers.pop(),
            statement=StatementKey(self._file, line),
            process=process,
            caller=caller,
            start=start,
            end=next(self._clock),
            inputs=variables(reads),
            outputs=variables(gives),
            then=then,
            is_last=is_last,
        )
        self.visits.append(visit)

    def visit(self, line, **details):
        with self.calling(line, **details):
            pass


def variables(values):
    return {name: Variable(value) for name, value in (values or {}).items()}


class Followed:
    """The chain that feeds the last line of `text`. `play(run, noise)` makes a run's visits from its own noise."""

    def __init__(self, folder, text, play, *, differed=True):
        path = folder / "train.py"
        text = textwrap.dedent(text).strip()
        path.write_text(text)
        first = Run(str(path))
        second = Run(str(path))
        play(first, 1000)
        play(second, 2000)
        entry = Frame(file=str(path), line=len(text.splitlines()))
        self.flow = LineFlow(Pairs(first.visits, second.visits))
        self.chain = self.flow.chain((entry,), differed=differed)

    @property
    def lines(self):
        return sorted(key.line for key in self.chain.feeds)

    @property
    def routes(self):
        """Each root's line, with the lines from there to the entry."""
        return {root.line: [key.line for key in self.chain.route(root)] for root in self.chain.roots}


def test_a_value_is_followed_through_variables(tmp_path):
    text = """
    salt = os.getpid()
    scale = salt + 1
    y = x * scale
    """

    def play(run, noise):
        run.visit(1, gives={"salt": noise})
        run.visit(2, reads={"salt": noise}, gives={"scale": noise + 1})
        run.visit(3, reads={"scale": noise + 1}, gives={"y": noise + 2})

    followed = Followed(tmp_path, text, play)
    assert followed.routes == {1: [2, 3]}
    source = unconfirmed_source(followed.flow, followed.chain, [])
    assert source.frame.source == "salt = os.getpid()" and not source.confirmed


def test_a_value_is_followed_out_of_the_function_that_returned_it(tmp_path):
    text = """
    def salt():
        return os.getpid()
    scale = salt() + 1
    y = x * scale
    """

    def play(run, noise):
        with run.calling(3, gives={"scale": noise + 1}):
            run.visit(2, gives={RETURNED: noise})
        run.visit(4, reads={"scale": noise + 1}, gives={"y": noise + 2})

    assert Followed(tmp_path, text, play).routes == {2: [3, 4]}


def test_an_argument_is_followed_to_the_call_that_passed_it(tmp_path):
    text = """
    def main():
        scaled(os.getpid())
    def scaled(scale):
        return x * scale
    """

    def play(run, noise):
        with run.calling(2):
            run.visit(4, reads={"scale": noise}, gives={RETURNED: noise + 1})

    assert Followed(tmp_path, text, play).routes == {2: [4]}


def test_a_constant_that_a_branch_chose_is_followed_to_what_decided_the_branch(tmp_path):
    text = """
    coin = os.urandom(1)[0]
    if coin % 2:
        scale = 111
    else:
        scale = 222
    y = x * scale
    """

    def play(run, noise):
        line, scale = {1000: (3, 111), 2000: (5, 222)}[noise]
        run.visit(1, gives={"coin": noise})
        run.visit(2, reads={"coin": noise}, then=line)
        run.visit(line, gives={"scale": scale})
        run.visit(6, reads={"scale": scale}, gives={"y": scale + 1})

    assert Followed(tmp_path, text, play).routes == {1: [2, 5, 6]}


def test_a_timer_that_feeds_only_a_log_is_never_met(tmp_path):
    text = """
    value = time.time()
    print(value)
    value = os.getpid()
    y = x * value
    """

    def play(run, noise):
        run.visit(1, gives={"value": noise + 500})
        run.visit(2, reads={"value": noise + 500})
        run.visit(3, gives={"value": noise})
        run.visit(4, reads={"value": noise}, gives={"y": noise + 1})

    followed = Followed(tmp_path, text, play)
    assert followed.routes == {3: [4]}
    assert followed.lines == [3, 4]


def test_a_value_is_followed_through_a_queue_to_another_thread(tmp_path):
    text = """
    def produce():
        token = os.getpid()
        box.put(token)
    number = box.get()
    y = x * number
    """

    def play(run, noise):
        run.visit(2, gives={"token": noise}, process="")
        run.visit(3, reads={"token": noise}, process="")
        run.visit(4, gives={"number": noise})
        run.visit(5, reads={"number": noise}, gives={"y": noise + 1})

    assert Followed(tmp_path, text, play).routes == {2: [4, 5]}


def test_two_sources_are_both_roots_and_neither_is_named_without_holding_it(tmp_path):
    text = """
    scale = os.getpid()
    shift = time.time()
    y = x * scale + shift
    """

    def play(run, noise):
        run.visit(1, gives={"scale": noise})
        run.visit(2, gives={"shift": noise + 1})
        run.visit(3, reads={"scale": noise, "shift": noise + 1}, gives={"y": noise + 2})

    followed = Followed(tmp_path, text, play)
    assert followed.routes == {1: [3], 2: [3]}
    assert unconfirmed_source(followed.flow, followed.chain, []) is None


def test_past_the_last_recorded_visit_names_give_candidates_but_no_root(tmp_path):
    text = """
    for turn in range(3000):
        data = os.urandom(turn == 2000)
        total += sum(data)
        took = time.time()
    y = x * total
    """

    def play(run, noise):
        run.visit(2, gives={"data": 300}, is_last=True)
        run.visit(3, reads={"data": 300, "total": 400}, gives={"total": 400}, is_last=True)
        run.visit(4, gives={"took": noise + 500}, is_last=True)
        run.visit(5, reads={"total": noise}, gives={"y": noise + 1})

    followed = Followed(tmp_path, text, play)
    assert followed.lines == [2, 3, 5]
    assert followed.routes == {}


def test_if_the_traced_runs_agree_names_give_candidates_but_no_root(tmp_path):
    text = """
    order = list(as_completed(jobs))
    title = "run"
    y = x[order]
    """

    def play(run, noise):
        run.visit(1, gives={"order": 300})
        run.visit(2, gives={"title": 400})
        run.visit(3, reads={"order": 300}, gives={"y": 500})

    followed = Followed(tmp_path, text, play, differed=False)
    assert followed.lines == [1, 3]
    assert followed.routes == {}
