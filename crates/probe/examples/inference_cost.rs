//! Prints the milliseconds of CPU that inference takes for 200 sites, and the faults that it finds.
//! There are ten, and with the argument `noisy` a little loss on all paths besides.

#[path = "../tests/support/mod.rs"]
mod support;

use rustix::time::{ClockId, clock_gettime};

fn main() {
    let is_noisy = std::env::args().any(|argument| argument == "noisy");
    let mesh = support::mesh(200, 1, 500, 1, |from, to, _| {
        support::behind(&[
            (to % 50 == 3, 0.05),
            (from % 50 == 7, 0.02),
            ([(11, 12), (150, 20)].contains(&(from, to)), 0.3),
            (is_noisy, 0.002),
        ])
    });
    let cpu_millis = || {
        let time = clock_gettime(ClockId::ProcessCPUTime);
        time.tv_sec * 1000 + time.tv_nsec / 1_000_000
    };
    let start = cpu_millis();
    let report = mesh.report();
    println!("{} {}", cpu_millis() - start, report.findings.len());
}
