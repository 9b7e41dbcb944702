//! `dropsleuth bisect offloads`.

use anyhow::{Context, Result, bail, ensure};
use dropsleuth_core::bisect::offloads::{self, Offload};
use dropsleuth_core::bisect::search::{Conclusion, Set, search};
use dropsleuth_core::plan::{DeviceKnob, Setting};
use dropsleuth_core::setting::{self, Netns};
use dropsleuth_core::text::{count, list};
use dropsleuth_linux::apply::{self, Device};
use serde_json::{Value, json};

use super::path_test::TestArgs;
use crate::changing::CommonArgs;
use crate::device_arg::DeviceArg;
use crate::output::{Status, note};
use crate::render::document::Tone::{Code, Dim, Loss, Plain};
use crate::render::document::{Document, Section};
use crate::trial::Ending;

/// Find the smallest set of offloads that breaks a path
///
/// Turns the devices' offloads off and on by halves, and runs a test each time. Traffic may pause
/// at each change. The settings are always put back.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  \
    sudo dropsleuth bisect offloads --at eth0 --at eth1 -- curl -sm 5 -o /dev/null http://10.0.0.2/big\n  \
    sudo dropsleuth bisect offloads --at node:in0 --at node:out0 --bulk 10.0.0.2:7007 --from hv1")]
pub struct Args {
    /// A device on the path (repeatable)
    #[arg(long, required = true, num_args = 1.., value_name = "[NETNS:]DEVICE")]
    at: Vec<DeviceArg>,

    /// Repeat every trial from the start, not only once the test has contradicted itself
    #[arg(long)]
    noisy: bool,

    #[command(flatten)]
    test: TestArgs,
}

pub fn run(args: Args, common: &CommonArgs) -> Result<Status> {
    let mut test = args.test.test()?;
    let (mut at, mut devices, mut seen) = (Vec::new(), Vec::new(), Vec::new());
    for arg in args.at {
        let open = Device::open(arg.netns.as_deref(), &arg.device);
        let device = open.with_context(|| format!("cannot use {arg}"))?;
        let identity = (arg.open_netns()?.id(), arg.device.clone());
        if !seen.contains(&identity) {
            seen.push(identity);
            at.push(arg);
            devices.push(device);
        }
    }
    common.ask("Go on?", |doc| {
        let text = format!("This turns the offloads of {} off and on.", list(&at, 9));
        doc.paragraph(Plain, &format!("{text} Traffic may pause at each change."));
    })?;
    let store = super::open_store(common)?;
    let offloads = offloads::offloads(&devices.iter_mut().map(on).collect::<Result<Vec<_>>>()?);
    ensure!(!offloads.is_empty(), "no offload that can be changed is on at {}", list(&at, 9));
    let mut entries = Vec::new();
    for Offload { device, features, .. } in &offloads {
        let DeviceArg { netns, device } = &at[*device];
        for knob in features.iter().cloned().map(DeviceKnob::Offload) {
            entries.push(apply::keep(&Setting::on_device(netns.as_deref(), device, knob))?);
        }
    }

    let mut found = Found { at, offloads, sets: Vec::new(), trials: Vec::new() };
    let conclusion = super::restoring(&store, entries, || {
        let suspects = offloads::suspects(&found.offloads);
        test.calibrate(|all_on| {
            found.switch(&mut devices, &(0..suspects.len()).filter(|_| all_on).collect())
        })?;
        search(&suspects, args.noisy, |on| {
            found.switch(&mut devices, on)?;
            let all = (on.is_empty() || on.len() == suspects.len()).then_some(!on.is_empty());
            // One hang may be the command's own. A second at the same settings is the path's.
            for _ in 0..2 {
                let (ending, remark) = test.run(all)?;
                let trial = Trial { on: on.clone(), ending, remark };
                note(&found.describe(found.trials.len(), &trial));
                found.trials.push(trial);
                if ending != Ending::TimedOut {
                    return anyhow::Ok(ending == Ending::Passed);
                }
            }
            // Everything else rests on the test's passing here.
            ensure!(
                !on.is_empty(),
                "the test hangs even with all offloads off, so it proves nothing (--timeout)"
            );
            Ok(false)
        })
    })?;
    let none = match conclusion {
        Conclusion::Culprits(sets) => {
            found.sets = sets;
            None
        }
        Conclusion::NotBroken => Some("the test passes as things are; it must fail to be of use"),
        Conclusion::NotTheSuspects => Some(
            "the test never passed, even with all offloads off: either it cannot pass, or these \
                  devices' offloads are not to blame",
        ),
        Conclusion::TooNoisy => Some("the test contradicts itself too often: make it run longer"),
    };
    common.emit("Offloads that break the path", &found)?;
    if let Some(why) = none {
        bail!("{why}");
    }
    Ok(Status::Done)
}

fn on(device: &mut Device) -> Result<Vec<String>> {
    let features = device.features()?.into_iter().filter(|it| it.is_on && it.is_changeable);
    Ok(features.map(|feature| feature.name).collect())
}

struct Trial {
    on: Set,
    ending: Ending,
    remark: String,
}

struct Found {
    at: Vec<DeviceArg>,
    offloads: Vec<Offload>,
    sets: Vec<Set>,
    trials: Vec<Trial>,
}

impl Found {
    fn switch(&self, devices: &mut [Device], on: &Set) -> Result<()> {
        for (index, (device, at)) in devices.iter_mut().zip(&self.at).enumerate() {
            let own = self.offloads.iter().enumerate().filter(|(_, it)| it.device == index);
            let wanted = own.flat_map(|(number, offload)| {
                offload.features.iter().map(move |name| (name.as_str(), on.contains(&number)))
            });
            let changed = device.request_features(&wanted.collect::<Vec<_>>());
            changed.with_context(|| format!("cannot change the offloads of {at}"))?;
        }
        Ok(())
    }

    fn name(&self, index: usize) -> String {
        let offload = &self.offloads[index];
        format!("{} on {}", offload.name, self.at[offload.device])
    }

    fn describe(&self, number: usize, Trial { on, ending, remark }: &Trial) -> String {
        let off: Vec<_> = (0..self.offloads.len()).filter(|it| !on.contains(it)).collect();
        let state = match (on.len(), &off[..]) {
            (_, []) => "as it is".to_owned(),
            (0, _) => "all off".to_owned(),
            (_, [only]) => format!("all but {}", self.name(*only)),
            (1..=3, _) => format!("only {}", list(on.iter().map(|&it| self.name(it)), 3)),
            (some, _) => format!("{some} of {} on", self.offloads.len()),
        };
        format!(
            "trial {:>2}: {}  {state}{remark}",
            number + 1,
            match ending {
                Ending::Passed => "good",
                Ending::Failed => "bad ",
                Ending::TimedOut => "hung",
            }
        )
    }

    /// For each set a sentence, and the command that cures it.
    fn verdicts(&self) -> impl Iterator<Item = (String, String)> {
        self.sets.iter().filter_map(|set| {
            let names = list(set.iter().map(|&it| self.name(it)), 9);
            let verb = if set.len() == 1 { "breaks the path" } else { "break the path together" };
            let offload = &self.offloads[*set.last()?];
            let DeviceArg { netns, device } = &self.at[offload.device];
            let knob = setting::DeviceKnob::Offload(offload.name.to_string());
            let off = knob.command(device, &setting::Value::Switch(false));
            let cure = Netns::given(netns.as_deref()).run(off).into();
            Some((format!("{names} {verb}."), cure))
        })
    }

    fn closing(&self) -> String {
        let trials = count(self.trials.len() as u64, "trial");
        let offloads = count(self.offloads.len() as u64, "offload");
        format!("{trials} over {offloads}. All settings are as they were.")
    }
}

impl Section for Found {
    fn json(&self) -> Vec<(&'static str, Value)> {
        let members = |set: &Set| -> Value {
            let member = |offload: &Offload| {
                let DeviceArg { netns, device } = &self.at[offload.device];
                json!({ "netns": netns, "device": device, "feature": offload.name })
            };
            set.iter().map(|&index| member(&self.offloads[index])).collect()
        };
        vec![
            ("culprits", members(&self.sets.iter().flatten().copied().collect())),
            ("sets", self.sets.iter().map(members).collect()),
            ("commands", self.verdicts().map(|(_, cure)| cure).collect()),
            ("trials", json!(self.trials.len())),
        ]
    }

    fn show(&self, doc: &mut Document) {
        for (verdict, cure) in self.verdicts() {
            doc.fact((Loss, "CULPRIT  "), &verdict);
            doc.line(&[(Dim, "    Fix  "), (Code, &cure)]);
            doc.gap();
        }
        doc.line(&[(Plain, &self.closing())]);
        // A terminal has shown them as they ran.
        if doc.is_page() {
            let trials = self.trials.iter().enumerate();
            doc.listing(0, trials.map(|(number, it)| vec![(Plain, self.describe(number, it))]));
        }
    }
}
