//! Turns runs of a test into verdicts: one run each, or as many as its noise calls for.

use std::collections::BTreeMap;

use super::{Conclusion, Set};

const CALIBRATION_RUNS: u32 = 10;
/// How much more often a broken path must fail than a sound one, for the test to be of use.
const LEAST_CONTRAST: f64 = 0.25;
const MOST_RUNS: u32 = 60;

pub struct Judge<F> {
    passes: F,
    verdicts: BTreeMap<Set, bool>,
    noise: Option<Noise>,
    /// Failures and runs with all suspects on, and with all off.
    calibration: [(u32, u32); 2],
}

/// A sequential probability ratio test, in logarithms of the odds that the path is broken.
struct Noise {
    per_failure: f64,
    per_pass: f64,
    enough: f64,
}

impl<E, F: FnMut(&Set) -> Result<bool, E>> Judge<F> {
    pub fn new(passes: F) -> Self {
        Self { passes, verdicts: BTreeMap::new(), noise: None, calibration: [(0, 0); 2] }
    }

    pub fn is_good(&mut self, on: &Set) -> Result<bool, E> {
        match self.verdicts.get(on) {
            Some(&known) => Ok(known),
            None => self.ask_again(on),
        }
    }

    pub fn ask_again(&mut self, on: &Set) -> Result<bool, E> {
        let is_good = match &self.noise {
            None => (self.passes)(on)?,
            Some(noise) => {
                let (mut odds, mut runs) = (0.0_f64, 0);
                while odds.abs() < noise.enough && runs < MOST_RUNS {
                    odds += if (self.passes)(on)? { noise.per_pass } else { noise.per_failure };
                    runs += 1;
                }
                odds < 0.0
            }
        };
        self.verdicts.insert(on.clone(), is_good);
        Ok(is_good)
    }

    /// Learns how often the test fails on a broken and on a sound path, and forgets all verdicts.
    /// Gives a conclusion if the two cannot be told apart.
    pub fn calibrate(&mut self, all: &Set, attempt: u32) -> Result<Option<Conclusion>, E> {
        let none = Set::new();
        let (mut broken, mut sound) = (0.0, 0.0);
        // A poor contrast may be bad luck, so it gets a second round.
        for _ in 0..2 {
            for (on, (failures, runs)) in [all, &none].into_iter().zip(&mut self.calibration) {
                for _ in 0..CALIBRATION_RUNS {
                    *failures += u32::from(!(self.passes)(on)?);
                    *runs += 1;
                }
            }
            // Never quite 0 or 1, which would let one run decide.
            let rate = |(failures, runs)| (f64::from(failures) + 0.5) / (f64::from(runs) + 1.0);
            [broken, sound] = self.calibration.map(rate);
            if broken - sound >= 2.0 * LEAST_CONTRAST {
                break;
            }
        }
        if broken - sound < LEAST_CONTRAST {
            return Ok(Some(match self.calibration {
                [(0, _), _] => Conclusion::NotBroken,
                [_, (failures, runs)] if failures == runs => Conclusion::NotTheSuspects,
                _ => Conclusion::TooNoisy,
            }));
        }
        self.noise = Some(Noise {
            per_failure: (broken / sound).ln(),
            per_pass: ((1.0 - broken) / (1.0 - sound)).ln(),
            enough: 4.0 + 2.0 * f64::from(attempt),
        });
        self.verdicts = BTreeMap::from([(all.clone(), false), (none, true)]);
        Ok(None)
    }
}
