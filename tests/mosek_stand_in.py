"""Testing Fusion without a licence: Clarabel solves the task that Fusion built, and MOSEK judges the point.

The task is read through MOSEK's own getters, with no code from conegauss.
"""

import clarabel
import mosek
import numpy as np
from scipy import sparse

ITR = mosek.soltype.itr
STATUSES = {
    "Solved": (mosek.solsta.optimal, mosek.prosta.prim_and_dual_feas),
    "AlmostSolved": (mosek.solsta.optimal, mosek.prosta.prim_and_dual_feas),
    "PrimalInfeasible": (mosek.solsta.prim_infeas_cer, mosek.prosta.prim_infeas),
    "DualInfeasible": (mosek.solsta.dual_infeas_cer, mosek.prosta.dual_infeas),
}
ENDINGS = {"MaxIterations": mosek.rescode.trm_max_iterations, "MaxTime": mosek.rescode.trm_max_time}


def by_rows(order):
    """Where MOSEK's packed entries (lower triangle by columns) stand in Clarabel's (by rows)."""
    column, row = np.triu_indices(order)
    return row * (row + 1) // 2 + column


class Problem:
    """A task over v = (its scalar unknowns, then the lower triangle of each matrix unknown, by columns)."""

    def __init__(self, task):
        self.task, self.scalars = task, task.getnumvar()
        self.orders = np.array([task.getdimbarvarj(j) for j in range(task.getnumbarvar())], dtype=int)
        self.starts = self.scalars + np.cumsum([0, *(self.orders * (self.orders + 1) // 2)])
        self.sign = -1 if task.getobjsense() == mosek.objsense.maximize else 1
        _, *cost = task.getbarcblocktriplet()
        self.cost = self.rows(1, ([0] * self.scalars, range(self.scalars), task.getc()), [0] * len(cost[0]), *cost)
        self.linear = self.rows(task.getnumcon(), task.getatrip(), *task.getbarablocktriplet()[1:])
        self.conic = self.rows(task.getaccntot(), task.getaccftrip(), *task.getaccbarfblocktriplet()[1:])

    def rows(self, count, triplets, where, which, i, j, values):
        which, i, j = (np.array(index, dtype=int) for index in (which, i, j))
        columns = self.starts[which] + j * self.orders[which] - j * (j - 1) // 2 + i - j
        row, column = np.r_[triplets[0], where].astype(int), np.r_[triplets[1], columns].astype(int)
        data = np.r_[triplets[2], np.where(i == j, 1, 2) * np.array(values)]
        return sparse.csr_array((data, (row, column)), shape=(count, self.starts[-1]))

    def solve(self):
        """Solve, load the point and its duals into the task, and return Clarabel's result."""
        task, key = self.task, mosek.boundkey
        identity = sparse.eye_array(self.starts[-1], format="csr")
        bounded = sparse.vstack([self.linear, identity[: self.scalars]], format="csr")
        bounds = task.getconboundslice(0, task.getnumcon()), task.getvarboundslice(0, self.scalars)
        keys, lower, upper = ([*a, *b] for a, b in zip(*bounds, strict=True))
        fixed, above, below = (
            np.array([k in kinds for k in keys]) for kinds in ([key.fx], [key.lo, key.ra], [key.up, key.ra])
        )
        lower, upper = np.array(lower), np.array(upper)
        parts = [  # F, g, the cone of F v + g, and where each row goes for Clarabel
            (bounded[fixed], -lower[fixed], clarabel.ZeroConeT(fixed.sum()), None),
            (bounded[above], -lower[above], clarabel.NonnegativeConeT(above.sum()), None),
            (-bounded[below], upper[below], clarabel.NonnegativeConeT(below.sum()), None),
        ]
        offsets, first = np.array(task.getaccgvector()), 0
        for k in range(task.getnumacc()):
            n, kind = task.getaccn(k), task.getdomaintype(task.getaccdomain(k))
            order = int(np.sqrt(2 * n))
            cone = {
                mosek.domaintype.rzero: clarabel.ZeroConeT(n),
                mosek.domaintype.rplus: clarabel.NonnegativeConeT(n),
                mosek.domaintype.quadratic_cone: clarabel.SecondOrderConeT(n),
                mosek.domaintype.svec_psd_cone: clarabel.PSDTriangleConeT(order),
            }[kind]
            positions = by_rows(order) if kind == mosek.domaintype.svec_psd_cone else None
            rows = slice(first, first := first + n)
            parts.append((self.conic[rows], offsets[rows] - task.getaccb(k), cone, positions))
        weights = [np.where(np.equal(*np.triu_indices(order)), 1, np.sqrt(2)) for order in self.orders]
        for order, start, weight in zip(self.orders, self.starts, weights, strict=False):
            F = sparse.diags_array(weight) @ identity[start : start + len(weight)]
            parts.append((F, 0 * weight, clarabel.PSDTriangleConeT(order), by_rows(order)))
        members = [task.getcone(k)[3] for k in range(task.getnumcone())]  # PICOS puts its cones on variables
        parts += [(identity[list(m)], np.zeros(len(m)), clarabel.SecondOrderConeT(len(m)), None) for m in members]

        ends = np.cumsum([0, *(len(g) for _, g, _, _ in parts)])
        positions = np.concatenate(
            [end + (np.arange(len(g)) if to is None else to) for end, (_, g, _, to) in zip(ends, parts, strict=False)]
        )
        F, g = sparse.vstack([part[0] for part in parts], format="csr"), np.concatenate([p[1] for p in parts])
        settings, back = clarabel.DefaultSettings(), np.argsort(positions)
        settings.verbose, settings.max_iter = False, task.getintparam(mosek.iparam.intpnt_max_iterations)
        settings.tol_gap_abs = settings.tol_gap_rel = task.getdouparam(mosek.dparam.intpnt_co_tol_rel_gap)
        settings.tol_feas = task.getdouparam(mosek.dparam.intpnt_co_tol_pfeas)
        if (seconds := task.getdouparam(mosek.dparam.optimizer_max_time)) >= 0:
            settings.time_limit = seconds
        cost, nothing = self.sign * self.cost.toarray()[0], sparse.csc_array((F.shape[1],) * 2)
        cones = [part[2] for part in parts]
        result = clarabel.DefaultSolver(nothing, cost, -F[back].tocsc(), g[back], cones, settings).solve()

        v, duals = np.array(result.x), np.split(self.sign * np.array(result.z)[positions], ends[1:-1])
        from_lower, from_upper, rows = np.zeros(len(keys)), np.zeros(len(keys)), task.getnumcon()
        from_lower[fixed], from_upper[fixed] = np.maximum(duals[0], 0), np.maximum(-duals[0], 0)
        from_lower[above], from_upper[below] = duals[1:3]
        task.putxx(ITR, v[: self.scalars])
        task.putxcslice(ITR, 0, rows, self.linear @ v)
        task.puty(ITR, (from_lower - from_upper)[:rows])
        task.putslc(ITR, from_lower[:rows])
        task.putsuc(ITR, from_upper[:rows])
        task.putslx(ITR, from_lower[rows:])
        task.putsux(ITR, from_upper[rows:])
        for k in range(task.getnumacc()):
            task.putaccdoty(ITR, k, duals[3 + k])
        for j, weight in enumerate(weights):
            task.putbarxj(ITR, j, v[self.starts[j] : self.starts[j + 1]])
            task.putbarsj(ITR, j, duals[3 + task.getnumacc() + j] / weight)
        cone_duals = np.zeros(self.scalars)
        for indices, dual in zip(members, duals[len(duals) - len(members) :], strict=True):
            cone_duals[list(indices)] = dual
        if members:
            task.putsnx(ITR, cone_duals)
        return result


def judge(task):
    """MOSEK's own measure of the loaded point: its largest violation, and the relative duality gap."""
    primal, *rest = task.getsolutioninfonew(ITR)
    dual, violations = rest[7], rest[:7] + rest[8:]
    return max(*violations, abs(primal - dual) / (1 + abs(primal)))


def install(monkeypatch):
    """Put Clarabel in the place of MOSEK's optimiser; the returned list gains `judge` of each optimum."""
    verdicts, last = [], {}

    def optimize(task):
        result = Problem(task).solve()
        native = str(result.status)
        ending = ENDINGS.get(native, mosek.rescode.ok)
        last["statuses"] = STATUSES.get(native, (mosek.solsta.unknown, mosek.prosta.unknown))
        last[mosek.iinfitem.optimize_response], last[mosek.iinfitem.intpnt_iter] = (
            int(ending),
            result.iterations,
        )
        # A run that asks for only a rough answer is not held to a fine one.
        if native.endswith("Solved") and task.getdouparam(mosek.dparam.intpnt_co_tol_rel_gap) < 1e-4:
            verdicts.append(judge(task))
        return ending

    monkeypatch.setattr(mosek.Task, "optimize", optimize)
    monkeypatch.setattr(mosek.Task, "getsolsta", lambda task, which: last["statuses"][0])
    monkeypatch.setattr(mosek.Task, "getprosta", lambda task, which: last["statuses"][1])
    monkeypatch.setattr(mosek.Task, "getintinf", lambda task, item: last[item])
    return verdicts
