//! Prints what snapshots of this host cost, for `benches/collect.sh`.

use dropsleuth_linux::collect::{Collector, Depth};
use rustix::time::{ClockId, clock_gettime};

const TICKS: u32 = 20;

fn cpu_us() -> i64 {
    let time = clock_gettime(ClockId::ProcessCPUTime);
    time.tv_sec * 1_000_000 + time.tv_nsec / 1000
}

fn main() -> anyhow::Result<()> {
    let start = cpu_us();
    let mut collector = Collector::new(&std::env::args().skip(1).collect::<Vec<_>>())?;
    let mut last = collector.snapshot(Depth::Full);
    let full = cpu_us();
    for _ in 0..TICKS {
        last = collector.snapshot(Depth::Tick);
    }
    println!("full_us {}", full - start);
    println!("tick_us {}", (cpu_us() - full) / i64::from(TICKS));
    println!("namespaces {}", last.namespaces.len());
    println!("devices {}", last.namespaces.iter().map(|n| n.devices.len()).sum::<usize>());
    let status = std::fs::read_to_string("/proc/self/status")?;
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"));
    println!("peak_kib {}", peak.unwrap_or_default().trim());
    Ok(())
}
