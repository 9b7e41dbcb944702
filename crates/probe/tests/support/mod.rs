//! Meshes with known faults, sampled as the probe would measure them.

use dropsleuth_probe::mesh::{Cell, Mesh};
use dropsleuth_probe::peers::Peer;
use dropsleuth_probe::wire::Class;

/// Node `n` is at site `n / per_site`. `loss` gives the true rate from one node to another.
pub fn mesh(
    nodes: usize,
    per_site: usize,
    packets: u64,
    seed: u64,
    loss: impl Fn(usize, usize, Class) -> f64,
) -> Mesh {
    let peer = |node: usize| Peer {
        name: format!("n{node}"),
        address: ([192, 0, 2, 1], node as u16).into(),
        site: format!("s{}", node / per_site),
    };
    let mut random = fastrand::Rng::with_seed(seed);
    let mut cells = Vec::new();
    for (from, to) in
        (0..nodes * nodes).map(|at| (at / nodes, at % nodes)).filter(|(from, to)| from != to)
    {
        for class in Class::ALL {
            let sent = if class == Class::Burst { packets / 10 } else { packets };
            let rate = loss(from, to, class);
            let lost = if rate > 0.0 {
                (0..sent).filter(|_| random.f64() < rate).count() as u64
            } else {
                0
            };
            cells.push(Cell { from, to, class, sent, lost, trials: sent, failed: lost });
        }
    }
    Mesh {
        peers: (0..nodes).map(peer).collect(),
        cells,
        unreachable: Vec::new(),
        unconfirmed: Default::default(),
        socket_drops: Vec::new(),
    }
}

/// The loss behind several faults, each of which applies or not.
pub fn behind(faults: &[(bool, f64)]) -> f64 {
    1.0 - faults.iter().filter(|(applies, _)| *applies).map(|(_, rate)| 1.0 - rate).product::<f64>()
}
