//! Writes three captures of a simulated lossy path, for the benchmark of memory.
//!
//! `simulate PACKETS FIRST SECOND THIRD` prints how many segments the second hop lost.

#[path = "../tests/support/mod.rs"]
mod support;

use std::fs::File;
use std::io::BufWriter;

use support::path::{Fault, Path, Point};
use support::traffic::{Flow, Protocol};
use support::wire::Wrap;

/// So many connections are open at a time, and each gives way to a new one after a few bursts.
const OPEN: u32 = 2000;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let packets: u64 =
        arguments.next().ok_or("give a number of packets and three files")?.parse()?;
    let files =
        arguments.map(|name| File::create(name).map(BufWriter::new)).collect::<Result<_, _>>()?;
    let point = |wraps: &[Wrap], translated| Point {
        wraps: wraps.to_vec(),
        snap_len: Some(150),
        translated,
        ..Point::default()
    };
    let points = vec![point(&[], false), point(&[Wrap::Vxlan], false), point(&[], true)];
    let mut path = Path::new(points, vec![(1, Fault::Random(1))], files, 1);
    let mut flows: Vec<_> =
        (0..OPEN).map(|it| Flow::new(Protocol::Tcp, it, &mut path.dice)).collect();
    let mut made = OPEN;
    // Ten segments and their acknowledgements.
    for _ in 0..packets / 20 {
        let flow = &mut flows[path.dice.below(OPEN.into()) as usize];
        flow.round(&mut path, 10);
        if !flow.is_waiting() && path.dice.percent(25) {
            (*flow, made) = (Flow::new(Protocol::Tcp, made, &mut path.dice), made + 1);
        }
    }
    println!("{}", path.truth.lost[1]);
    path.files.into_iter().try_for_each(|file| file.finish().map(drop))?;
    Ok(())
}
