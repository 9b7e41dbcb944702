//! Finds the smallest set of faults that explains a mesh's losses.
//!
//! A packet survives each fault on its way independently, so survival is a product and the
//! hazards (minus its logarithm) add up. The search maximises the likelihood less a price for each
//! fault, and for each class of traffic that the fault is said to hit.

use std::collections::{BTreeMap, BTreeSet, BinaryHeap, HashMap};

use super::Cell;
use super::scope::{Layout, Scope};
use crate::peers::Peer;

/// The hazard of a healthy path.
const FLOOR: f64 = 2e-5;
const CEILING: f64 = 12.0;
/// Prices and margins are in units of log likelihood.
const FAULT_PRICE: f64 = 3.0;
const CLASS_PRICE: f64 = 1.5;
/// An explanation that is less than 20 times worse is a rival.
const RIVAL_MARGIN: f64 = 3.0;
const WORTHWHILE: f64 = 0.01;
/// One fault never hits all its paths equally hard. However much a cell lost, it weighs as if it
/// had lost at most this many, so that differences of a third or so need no fault of their own.
const MOST_TELLING_LOSSES: f64 = 10.0;
const MOST_ROUNDS: usize = 6;
/// A fault on more lossy cells than this barely moves when a small one changes.
const LARGE: usize = 2000;
/// Bounds the time spent on a mesh in which hundreds of things are broken.
const MOST_CHALLENGED: usize = 64;

type Hazards = [f64; 3];
const NONE: Hazards = [0.0; 3];

#[derive(Debug, Clone)]
pub struct Fault {
    pub scope: Scope,
    /// By class; zero for those that it spares.
    pub hazards: [f64; 3],
    /// The lossy cells that it hits, by position.
    pub cells: Vec<usize>,
    /// Scopes that explain the same losses about as well.
    pub rivals: Vec<Scope>,
}

struct Candidate {
    scope: Scope,
    price: f64,
    hazards: Hazards,
    /// By class: the cells with failures, and the weight of all trials that passed.
    lossy: [Vec<usize>; 3],
    passed: [f64; 3],
}

struct Model {
    candidates: Vec<Candidate>,
    /// By cell.
    failed: Vec<f64>,
    hazard: Vec<f64>,
    covered_by: Vec<Vec<usize>>,
}

pub fn infer(peers: &[Peer], cells: &[Cell]) -> Vec<Fault> {
    let mut model = Model::new(&Layout::new(peers), cells);
    for _ in 0..MOST_ROUNDS {
        let mut gained = model.add_greedily();
        for _ in 0..3 {
            gained += model.active().into_iter().map(|fault| model.refit(fault)).sum::<f64>();
        }
        for fault in model.active().into_iter().take(MOST_CHALLENGED) {
            let best = model.alternatives(fault).into_iter().max_by(|a, b| a.1.total_cmp(&b.1));
            if let Some((rival, _)) = best.filter(|(_, gain)| *gain > WORTHWHILE) {
                gained += model.replace(fault, rival);
            }
        }
        if gained < 1.0 {
            break;
        }
    }
    let faults = model.active();
    let describe = |(rank, fault): (usize, usize)| {
        let alternatives =
            if rank < MOST_CHALLENGED { model.alternatives(fault) } else { Vec::new() };
        let close = alternatives.into_iter().filter(|(_, gain)| *gain > -RIVAL_MARGIN);
        let rivals = close.filter_map(|(rival, _)| Some(model.candidates[rival?].scope)).collect();
        let Candidate { scope, hazards, ref lossy, .. } = model.candidates[fault];
        let hit = lossy.iter().zip(hazards).filter(|(_, hazard)| *hazard > 0.0);
        Fault { scope, hazards, cells: hit.flat_map(|(cells, _)| cells).copied().collect(), rivals }
    };
    faults.into_iter().enumerate().map(describe).collect()
}

impl Model {
    fn new(layout: &Layout, cells: &[Cell]) -> Self {
        let weight = |cell: &Cell| 1.0 / (1.0 + cell.failed as f64 / MOST_TELLING_LOSSES);
        let mut by_scope: HashMap<Scope, Candidate> = HashMap::new();
        for (index, cell) in cells.iter().enumerate() {
            for scope in layout.scopes(cell.from, cell.to) {
                let candidate = by_scope.entry(scope).or_insert_with(|| Candidate {
                    scope,
                    price: FAULT_PRICE + (layout.count_alike(scope) as f64).ln(),
                    hazards: NONE,
                    lossy: Default::default(),
                    passed: NONE,
                });
                candidate.passed[cell.class as usize] +=
                    cell.trials.saturating_sub(cell.failed) as f64 * weight(cell);
                candidate.lossy[cell.class as usize].extend((cell.failed > 0).then_some(index));
            }
        }
        let mut candidates: Vec<_> =
            by_scope.into_values().filter(|candidate| candidate.size() > 0).collect();
        candidates.sort_unstable_by_key(|candidate| candidate.scope);
        let mut covered_by = vec![Vec::new(); cells.len()];
        for (index, candidate) in candidates.iter().enumerate() {
            candidate.lossy.iter().flatten().for_each(|&cell| covered_by[cell].push(index));
        }
        let failed = cells.iter().map(|cell| cell.failed as f64 * weight(cell)).collect();
        Self { candidates, failed, hazard: vec![FLOOR; cells.len()], covered_by }
    }

    /// The faults that are believed in at present, the widest first.
    fn active(&self) -> Vec<usize> {
        let mut active: Vec<_> =
            (0..self.candidates.len()).filter(|&at| self.is_active(at)).collect();
        active.sort_by_key(|&at| std::cmp::Reverse(self.candidates[at].size()));
        active
    }

    fn is_active(&self, at: usize) -> bool {
        self.candidates[at].hazards != NONE
    }

    /// The lossy cells of one class: their failures, and their hazards from other faults.
    fn without(&self, at: usize, class: usize) -> impl Iterator<Item = (f64, f64)> {
        let Candidate { lossy, hazards, .. } = &self.candidates[at];
        lossy[class]
            .iter()
            .map(move |&cell| (self.failed[cell], (self.hazard[cell] - hazards[class]).max(FLOOR)))
    }

    /// What a candidate with this hazard adds to the score in one class.
    fn class_gain(&self, at: usize, class: usize, hazard: f64) -> f64 {
        if hazard == 0.0 {
            return 0.0;
        }
        let explain = |(failed, rest): (f64, f64)| {
            failed * ((-rest - hazard).exp_m1() / (-rest).exp_m1()).ln()
        };
        self.without(at, class).map(explain).sum::<f64>()
            - hazard * self.candidates[at].passed[class]
            - CLASS_PRICE
    }

    fn gain(&self, at: usize, hazards: Hazards) -> f64 {
        let price = if hazards == NONE { 0.0 } else { self.candidates[at].price };
        (0..3).map(|class| self.class_gain(at, class, hazards[class])).sum::<f64>() - price
    }

    /// Newton's method, on the reciprocal of the slope, which is nearly a straight line.
    fn likeliest_hazard(&self, at: usize, class: usize) -> f64 {
        let passed = self.candidates[at].passed[class].max(1e-9);
        let failed: f64 = self.without(at, class).map(|(failed, _)| failed).sum();
        let mut hazard = (failed / passed).ln_1p().min(CEILING);
        if failed == 0.0 {
            return 0.0;
        }
        for _ in 0..30 {
            let (mut slope, mut bend) = (0.0, 0.0);
            for (failed, rest) in self.without(at, class) {
                let odds = 1.0 / (rest + hazard).exp_m1();
                slope += failed * odds;
                bend += failed * odds * (1.0 + odds);
            }
            let next = (hazard + slope * (slope / passed - 1.0) / bend).clamp(0.0, CEILING);
            let has_settled = (next - hazard).abs() <= 1e-3 * hazard;
            hazard = next;
            if has_settled {
                break;
            }
        }
        hazard
    }

    /// A candidate's best hazards while all others stay, and what they would add to the score.
    fn best(&self, at: usize) -> (Hazards, f64) {
        let (mut hazards, mut gain) = (NONE, -self.candidates[at].price);
        for (class, slot) in hazards.iter_mut().enumerate() {
            let hazard = self.likeliest_hazard(at, class);
            let class_gain = self.class_gain(at, class, hazard);
            if class_gain > 0.0 {
                (*slot, gain) = (hazard, gain + class_gain);
            }
        }
        if gain > 0.0 { (hazards, gain) } else { (NONE, 0.0) }
    }

    fn set(&mut self, at: usize, hazards: Hazards) {
        let candidate = &mut self.candidates[at];
        for (class, cells) in candidate.lossy.iter().enumerate() {
            cells
                .iter()
                .for_each(|&cell| self.hazard[cell] += hazards[class] - candidate.hazards[class]);
        }
        candidate.hazards = hazards;
    }

    /// Like the other methods that change the model, it returns the change of the score.
    fn refit(&mut self, at: usize) -> f64 {
        let ((hazards, gain), before) = (self.best(at), self.gain(at, self.candidates[at].hazards));
        self.set(at, hazards);
        gain - before
    }

    /// Adding a fault only lowers the gains of the rest, so only the leader is reckoned anew.
    fn add_greedily(&mut self) -> f64 {
        let entry = |model: &Self, at| (model.best(at).1.to_bits(), std::cmp::Reverse(at));
        let inactive = (0..self.candidates.len()).filter(|&at| !self.is_active(at));
        let mut queue: BinaryHeap<_> =
            inactive.map(|at| entry(self, at)).filter(|(gain, _)| *gain > 0).collect();
        let mut gained = 0.0;
        while let Some((_, std::cmp::Reverse(at))) = queue.pop() {
            match entry(self, at) {
                (0, _) => {}
                now if queue.peek().is_some_and(|next| *next > now) => queue.push(now),
                _ => gained += self.refit(at),
            }
        }
        gained
    }

    /// The other faults on this one's cells, which would have to adjust to a change.
    fn overlapping(&self, at: usize) -> BTreeSet<usize> {
        let cells = self.candidates[at].lossy.iter().flatten();
        let others = cells.flat_map(|&cell| &self.covered_by[cell]).copied();
        others
            .filter(|&other| {
                other != at && self.is_active(other) && self.candidates[other].size() <= LARGE
            })
            .collect()
    }

    fn replace(&mut self, fault: usize, rival: Option<usize>) -> f64 {
        let adjusting = self.adjusting(fault, rival);
        let lost = self.gain(fault, self.candidates[fault].hazards);
        self.set(fault, NONE);
        adjusting.iter().chain(&adjusting).map(|&at| self.refit(at)).sum::<f64>() - lost
    }

    fn adjusting(&self, fault: usize, rival: Option<usize>) -> Vec<usize> {
        let mut others = self.overlapping(fault);
        others.extend(rival.iter().flat_map(|&rival| self.overlapping(rival)));
        rival.into_iter().chain(others.into_iter().filter(|&at| at != fault)).collect()
    }

    /// What the score would gain without this fault, or with another in its place.
    fn alternatives(&mut self, fault: usize) -> Vec<(Option<usize>, f64)> {
        if !self.is_active(fault) {
            return Vec::new();
        }
        let Candidate { lossy, hazards, .. } = &self.candidates[fault];
        let mut shared: BTreeMap<usize, f64> = BTreeMap::new();
        for &cell in (0..3).filter(|&class| hazards[class] > 0.0).flat_map(|class| &lossy[class]) {
            self.covered_by[cell]
                .iter()
                .for_each(|&other| *shared.entry(other).or_default() += self.failed[cell]);
        }
        let half = shared[&fault] / 2.0;
        shared.retain(|&other, shared| {
            *shared >= half && !self.is_active(other) && self.candidates[other].size() <= LARGE
        });
        let try_out = |rival: Option<usize>| {
            let touched = self.adjusting(fault, rival).into_iter().chain([fault]);
            let saved: Vec<_> = touched.map(|at| (at, self.candidates[at].hazards)).collect();
            let gain = self.replace(fault, rival);
            let has_taken_over = rival.is_none_or(|rival| self.is_active(rival));
            saved.into_iter().for_each(|(at, hazards)| self.set(at, hazards));
            has_taken_over.then_some((rival, gain))
        };
        shared.into_keys().map(Some).chain([None]).filter_map(try_out).collect()
    }
}

impl Candidate {
    fn size(&self) -> usize {
        self.lossy.iter().map(Vec::len).sum()
    }
}
