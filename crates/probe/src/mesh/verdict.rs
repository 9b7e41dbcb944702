//! Turns the fitted faults into findings, with each lost packet in one of them.

use std::collections::{BTreeMap, BTreeSet};

use dropsleuth_core::report::{Cause, Confidence, Finding, Place, Report, Unchecked};
use dropsleuth_core::setting::command;
use dropsleuth_core::text::{count, list, number, share};

use super::scope::Layout;
use super::{Cell, Fault, Mesh, infer};
use crate::client::rate_ruled_out;
use crate::wire::{Class, Unconfirmed};

const ORIGIN: &str = "probe: counted by the receivers";

impl Class {
    pub fn title(self) -> &'static str {
        match self {
            Self::Small => "small packets",
            Self::Full => "full-size packets",
            Self::Burst => "segments in TCP bursts",
        }
    }
}

impl Mesh {
    pub fn report(&self) -> Report {
        let faults = infer(&self.peers, &self.cells);
        let (shares, stray) = self.share_out(&faults);
        let layout = Layout::new(&self.peers);
        let mut crossing: BTreeMap<_, _> =
            faults.iter().map(|fault| (fault.scope, Vec::new())).collect();
        for cell in &self.cells {
            for scope in layout.scopes(cell.from, cell.to) {
                crossing.entry(scope).and_modify(|cells| cells.push(cell));
            }
        }
        let finding =
            |(fault, lost): (&Fault, _)| self.finding(fault, lost, &crossing[&fault.scope]);
        let mut findings: Vec<_> = faults.iter().zip(shares).map(finding).collect();
        findings.extend(self.silent_pairs(&layout, &faults));
        let mut report = Report::new(findings);
        if stray > 0 {
            let stray = count(stray, "lost packet");
            report.notes.push(format!(
                "{stray}: too few to place, or to call a fault. A longer run may tell."
            ));
        }
        for (peer, &drops) in
            self.peers.iter().zip(&self.socket_drops).filter(|(_, drops)| **drops > 0)
        {
            report.notes.push(format!(
                "{} reached {} and were dropped at its probe's socket, for a bad checksum or a full buffer. They count as lost on the way in.",
                count(drops.into(), "datagram"),
                peer.name
            ));
        }
        for (&(from, to), why) in &self.unconfirmed {
            let (from, to) = (&self.peers[from].name, &self.peers[to]);
            let why = if let Unconfirmed::Failed(why) = why { why } else { "no answer" };
            let needs = format!("a connection from there to {} ({why})", to.address);
            report.unchecked.push(Unchecked::new(format!("{from} to {}", to.name), needs));
        }
        report
    }

    /// If nothing was lost: the rate that even the least probed cell rules out.
    pub fn loss_rate_ruled_out(&self) -> Option<f64> {
        let datagrams = self.cells.iter().filter(|cell| cell.class != Class::Burst);
        let fewest = datagrams.map(|cell| cell.sent).min()?;
        rate_ruled_out(fewest).filter(|_| self.cells.iter().all(|cell| cell.lost == 0))
    }

    /// Splits each cell's loss among its faults, by their hazards. The second part is the rest.
    fn share_out(&self, faults: &[Fault]) -> (Vec<[u64; 3]>, u64) {
        let mut left: Vec<(u64, f64)> = self.cells.iter().map(|cell| (cell.lost, 0.0)).collect();
        let hazard = |fault: &Fault, cell: usize| fault.hazards[self.cells[cell].class as usize];
        for fault in faults {
            fault.cells.iter().for_each(|&cell| left[cell].1 += hazard(fault, cell));
        }
        let take = |fault: &Fault| {
            let mut taken = [0; 3];
            for &cell in &fault.cells {
                let (lost, hazards) = &mut left[cell];
                let part =
                    ((*lost as f64 * hazard(fault, cell) / *hazards).round() as u64).min(*lost);
                (*lost, *hazards) = (*lost - part, *hazards - hazard(fault, cell));
                taken[self.cells[cell].class as usize] += part;
            }
            taken
        };
        (faults.iter().map(take).collect(), left.iter().map(|(lost, _)| lost).sum())
    }

    fn finding(&self, fault: &Fault, lost: [u64; 3], crossing: &[&Cell]) -> Finding {
        let place = fault.scope.describe(&self.peers);
        let mut rivals: BTreeSet<_> =
            fault.rivals.iter().map(|rival| rival.describe(&self.peers)).collect();
        rivals.remove(&place);
        let confidence = if rivals.is_empty() { Confidence::Likely } else { Confidence::Possible };
        let packets = Some(lost.iter().sum());
        let mut finding =
            Finding::new(Cause::PATH_LOSS, confidence, packets, fault.scope.place(&self.peers));

        let sent = |class| {
            crossing.iter().filter(|cell| cell.class == class).map(|cell| cell.sent).sum::<u64>()
        };
        // What another fault took never had its chance to be lost here.
        let exposed = |class: Class| {
            let cells = crossing.iter().filter(|cell| cell.class == class);
            cells.map(|cell| cell.sent - cell.lost).sum::<u64>() + lost[class as usize]
        };
        let is_hit = |class: Class| lost[class as usize] > 0;
        let (hit, spared): (Vec<_>, Vec<_>) = Class::ALL
            .into_iter()
            .filter(|&class| sent(class) > 0)
            .partition(|&class| is_hit(class));
        finding.out_of = Some(hit.iter().map(|&class| exposed(class)).sum());
        let rates = hit.iter().map(|&class| {
            format!("{} of {}", share(lost[class as usize], exposed(class)), class.title())
        });
        finding.summary = format!("Lost {place}: {}", list(rates, 3));
        if !spared.is_empty() {
            finding.summary += &format!(
                ", but not {}",
                spared.iter().map(|class| class.title()).collect::<Vec<_>>().join(" or ")
            );
        }
        finding.summary += ".";
        for &class in &hit {
            let cells = || crossing.iter().filter(|cell| cell.class == class);
            let text = format!(
                "{} of {} {}, on {} of the {} there",
                number(lost[class as usize]),
                number(exposed(class)),
                class.title(),
                cells().filter(|cell| cell.lost > 0).count(),
                count(cells().count() as u64, "path"),
            );
            finding.cite(text, ORIGIN);
        }
        if !rivals.is_empty() {
            let rivals = rivals.into_iter().collect::<Vec<_>>().join(", or ");
            finding.summary += &format!(" The data cannot tell this from loss {rivals}.");
            finding.next_step(
                "Add a peer at another site, or run for longer, to tell them apart.",
                None,
            );
        }
        // The worst path is often one that crosses a second fault.
        let mut lossy: Vec<_> = fault.cells.iter().map(|&cell| &self.cells[cell]).collect();
        lossy.sort_by_key(|cell| cell.lost);
        if let Some(typical) = lossy.get(lossy.len() / 2) {
            self.advise(&mut finding, &hit, typical);
        }
        finding
    }

    fn advise(&self, finding: &mut Finding, hit: &[Class], path: &Cell) {
        let (from, to) = (&self.peers[path.from].name, self.peers[path.to].address);

        let (hint, probe) = match hit.first() {
            Some(Class::Burst) => (
                "Single packets pass, so suspect an offload that merges segments (GRO, LRO, TSO), or a very short queue. ",
                command!("bulk {} --direction up", to),
            ),
            Some(Class::Full) => {
                ("Small packets pass, so suspect an MTU. ", command!("udp {} --sweep-size", to))
            }
            _ => ("", command!("udp {}", to)),
        };
        finding.next_step(
            format!("{hint}Look closer from {from}."),
            command!("dropsleuth probe {}", probe),
        );
        finding.diagnose_next("Meanwhile, watch the gateways on that way.");
    }

    /// Live peers that cannot connect to each other, unless a known fault lies between them.
    fn silent_pairs(&self, layout: &Layout, faults: &[Fault]) -> Vec<Finding> {
        let known: BTreeSet<_> = faults.iter().map(|fault| fault.scope).collect();
        let mut by_sites: BTreeMap<(&str, &str), Vec<String>> = BTreeMap::new();
        for (&(from, to), why) in &self.unconfirmed {
            let is_explained = layout
                .scopes(from, to)
                .chain(layout.scopes(to, from))
                .any(|scope| known.contains(&scope));
            if matches!(why, Unconfirmed::Silent) && !is_explained {
                let (from, to) = (&self.peers[from], &self.peers[to]);
                let (forth, back) = ((&*from.site, &*to.site), (&*to.site, &*from.site));
                let sites = if by_sites.contains_key(&back) { back } else { forth };
                by_sites.entry(sites).or_default().push(format!("{} to {}", from.name, to.name));
            }
        }
        let finding = |((from, to), pairs): ((&str, &str), Vec<String>)| {
            let place =
                Place { from: Some(from.to_owned()), to: Some(to.to_owned()), ..Place::default() };
            let mut finding = Finding::new(Cause::PATH_LOSS, Confidence::Possible, None, place);
            finding.summary = format!(
                "Peers at {from} and {to} are alive and cannot connect: everything is lost in one direction or both, possibly as intended."
            );
            finding.cite(format!("no answer from {}", list(pairs, 4)), "probe: TCP connect");
            finding.next_step(
                "Check the firewalls and routes between them for the probe's port.",
                None,
            );
            finding
        };
        by_sites.into_iter().map(finding).collect()
    }
}
