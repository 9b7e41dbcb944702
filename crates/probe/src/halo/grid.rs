//! Ranks on a grid, and a model of how stalls spread through it.

/// Rank updates for one prediction.
const EFFORT: usize = 4_000_000;
const ENOUGH_STALLS: f64 = 500.0;
const LEAST_STEPS: usize = 2000;

/// Rows of equal length, but for the last.
#[derive(Debug, Clone, Copy)]
pub struct Grid {
    pub ranks: usize,
    pub columns: usize,
}

/// One step's costs, all in the same unit.
#[derive(Debug, Clone, Copy)]
pub struct Costs {
    pub compute: f64,
    pub exchange: f64,
    pub stall: f64,
    pub stalls_per_message: f64,
}

impl Grid {
    pub fn new(ranks: usize) -> Self {
        Self { ranks, columns: (ranks as f64).sqrt().ceil() as usize }
    }

    pub fn rows(self) -> usize {
        self.ranks.div_ceil(self.columns)
    }

    pub fn neighbours(self, rank: usize) -> impl Iterator<Item = usize> {
        let column = rank % self.columns;
        let left = (column > 0).then(|| rank - 1);
        let right = (column + 1 < self.columns).then_some(rank + 1);
        let all = [left, right, rank.checked_sub(self.columns), Some(rank + self.columns)];
        all.into_iter().flatten().filter(move |&other| other < self.ranks)
    }

    /// Each step has one message on each of these.
    pub fn edges(self) -> Vec<(usize, usize)> {
        (0..self.ranks)
            .flat_map(|rank| self.neighbours(rank).map(move |other| (rank, other)))
            .collect()
    }

    /// A stall spreads by one rank a step, and two that meet cost only as much as one. There is
    /// no formula for that, so unless stalls are too rare to meet, the grid is simulated.
    pub fn efficiency(self, costs: Costs) -> f64 {
        let edges = self.edges();
        let per_step = costs.stalls_per_message * edges.len() as f64;
        let are_apart = per_step * ((self.rows() + self.columns) as f64) < 0.2;
        let stalls_felt = if are_apart { per_step } else { self.simulate(&edges, per_step) };
        costs.compute / (costs.compute + costs.exchange + costs.stall * stalls_felt)
    }

    /// By how many stalls the average rank falls behind in a step.
    fn simulate(self, edges: &[(usize, usize)], per_step: f64) -> f64 {
        let steps = ((ENOUGH_STALLS / per_step) as usize).min(EFFORT / self.ranks).max(LEAST_STEPS);
        let mut random = fastrand::Rng::with_seed(1);
        let mut stalls_in = vec![0u32; steps];
        let stalls = (per_step.min(edges.len() as f64) * steps as f64).round() as usize;
        (0..stalls).for_each(|_| stalls_in[random.usize(..steps)] += 1);
        let (mut behind, mut before) = (vec![0u32; self.ranks], vec![0u32; self.ranks]);
        for stalls in stalls_in {
            if stalls == 0 && behind.iter().all(|&each| each == behind[0]) {
                continue;
            }
            before.copy_from_slice(&behind);
            for &(from, to) in edges {
                behind[to] = behind[to].max(before[from]);
            }
            for _ in 0..stalls {
                let (from, to) = edges[random.usize(..edges.len())];
                for rank in [from, to] {
                    behind[rank] = behind[rank].max(before[from] + 1);
                }
            }
        }
        behind.iter().map(|&each| f64::from(each)).sum::<f64>() / (self.ranks * steps) as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_number_of_ranks_makes_a_grid_of_mutual_neighbours() {
        assert_eq!(Grid::new(4).edges().len(), 8);
        for grid in (2..40).map(Grid::new) {
            let edges = grid.edges();
            assert!(edges.iter().all(|&(from, to)| edges.contains(&(to, from))));
            assert!((0..grid.ranks).all(|rank| (1..=4).contains(&grid.neighbours(rank).count())));
        }
    }

    #[test]
    fn efficiency_falls_with_ranks_but_less_than_if_stalls_added_up() {
        let costs = Costs { compute: 10.0, exchange: 0.0, stall: 200.0, stalls_per_message: 5e-4 };
        let [few, many] = [4, 256].map(|ranks| Grid::new(ranks).efficiency(costs));
        assert!((few - 10.0 / 10.8).abs() < 1e-9);
        let if_added_up = 10.0 / (10.0 + 200.0 * 5e-4 * 960.0);
        assert!(many < 0.6 && many > 1.5 * if_added_up, "{many}");
        assert_eq!(Grid::new(256).efficiency(Costs { stalls_per_message: 0.0, ..costs }), 1.0);
    }
}
