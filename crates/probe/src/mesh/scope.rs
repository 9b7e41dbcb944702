//! The places where a fault can be, and the pairs of peers that each would hit.

use dropsleuth_core::report::{Direction, Place};

use crate::peers::Peer;

/// A site is named by the position of its first peer.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Scope {
    /// From one site to another, or within one.
    Link {
        from: usize,
        to: usize,
    },
    /// With `inside`, traffic between the site's own nodes is hit too.
    Site {
        site: usize,
        direction: Direction,
        inside: bool,
    },
    Node {
        node: usize,
        direction: Direction,
    },
    Pair {
        from: usize,
        to: usize,
    },
    Everywhere,
}

pub(super) struct Layout {
    site_of: Vec<usize>,
    /// By site.
    nodes_in: Vec<usize>,
    sites: usize,
}

impl Layout {
    pub fn new(peers: &[Peer]) -> Self {
        let first =
            |peer: &Peer| peers.iter().position(|other| other.site == peer.site).unwrap_or(0);
        let site_of: Vec<_> = peers.iter().map(first).collect();
        let mut nodes_in = vec![0; peers.len()];
        site_of.iter().for_each(|&site| nodes_in[site] += 1);
        Self { sites: nodes_in.iter().filter(|&&nodes| nodes > 0).count(), site_of, nodes_in }
    }

    /// A node that is alone at its site is that site, and gets no scope of its own.
    pub fn scopes(&self, from: usize, to: usize) -> impl Iterator<Item = Scope> {
        let (source, destination) = (self.site_of[from], self.site_of[to]);
        let has_company = |node: usize| self.nodes_in[self.site_of[node]] > 1;
        let at_end = |node: usize, direction| {
            let site = self.site_of[node];
            [
                (source != destination).then_some(Scope::Site { site, direction, inside: false }),
                (has_company(node) && self.sites > 1).then_some(Scope::Site {
                    site,
                    direction,
                    inside: true,
                }),
                has_company(node).then_some(Scope::Node { node, direction }),
            ]
        };
        let between = [
            (self.sites > 1).then_some(Scope::Link { from: source, to: destination }),
            (has_company(from) || has_company(to)).then_some(Scope::Pair { from, to }),
            (self.site_of.len() > 2).then_some(Scope::Everywhere),
        ];
        [between, at_end(from, Direction::Egress), at_end(to, Direction::Ingress)]
            .into_iter()
            .flatten()
            .flatten()
    }

    /// The more scopes there are of a kind, the likelier one of them looks bad by chance.
    pub fn count_alike(&self, scope: Scope) -> usize {
        let nodes = self.site_of.len();
        match scope {
            Scope::Link { .. } => self.sites * (self.sites - 1),
            Scope::Site { .. } => 2 * self.sites,
            Scope::Node { .. } => 2 * nodes,
            Scope::Pair { .. } => nodes * (nodes - 1),
            Scope::Everywhere => 1,
        }
    }
}

impl Scope {
    pub fn place(self, peers: &[Peer]) -> Place {
        let (name, site_of) =
            (|at: usize| Some(peers[at].name.clone()), |at: usize| Some(peers[at].site.clone()));
        let place = Place::default();
        match self {
            Self::Link { from, to } => Place { from: site_of(from), to: site_of(to), ..place },
            Self::Site { site, direction, .. } => {
                Place { site: site_of(site), direction: Some(direction), ..place }
            }
            Self::Node { node, direction } => {
                Place { host: name(node), site: site_of(node), direction: Some(direction), ..place }
            }
            Self::Pair { from, to } => Place { from: name(from), to: name(to), ..place },
            Self::Everywhere => place,
        }
    }

    /// Completes "packets are lost ...".
    pub fn describe(self, peers: &[Peer]) -> String {
        let way = |direction| {
            if direction == Direction::Ingress { "on the way into" } else { "on the way out of" }
        };
        match self {
            Self::Link { from, to } if from == to => format!("within site {}", peers[from].site),
            Self::Link { from, to } => {
                format!("on the link from {} to {}", peers[from].site, peers[to].site)
            }
            Self::Site { site, direction, .. } => {
                format!("{} site {}", way(direction), peers[site].site)
            }
            Self::Node { node, direction } => {
                format!("{} node {}", way(direction), peers[node].name)
            }
            Self::Pair { from, to } => {
                format!("from node {} to node {}", peers[from].name, peers[to].name)
            }
            Self::Everywhere => "on all paths alike".to_owned(),
        }
    }
}
