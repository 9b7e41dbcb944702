//! The flat form in which steps and journal entries are stored.

use serde::{Deserialize, Serialize};
use serde_json::Value as Json;
use serde_with::skip_serializing_none;

use crate::model::is_default;
use crate::plan::{Channel, DeviceKnob, Entry, Knob, ProcessId, Setting, Step, Sysctl, Value};
use crate::report::Cause;
use crate::setting::{Kind, is_word};

#[rustfmt::skip]
const NAMES: [&str; 18] = [
    "txqueuelen", "rx-ring", "tx-ring", "rx-channels", "tx-channels", "combined-channels",
    "offload", "rps-cpus", "rps-flow-count", "xps-cpus", "socket-buffer", "irq-affinity",
    "irqbalance", "governor", "thread-affinity", "process-affinity", "vcpu-pin", "emulator-pin",
];

#[skip_serializing_none]
#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Fields {
    cause: Option<String>,
    setting: String,
    netns: Option<String>,
    device: Option<String>,
    feature: Option<String>,
    queue: Option<u32>,
    irq: Option<u32>,
    irq_name: Option<String>,
    cpu: Option<u32>,
    pid: Option<u32>,
    started: Option<u64>,
    tid: Option<u32>,
    socket: Option<u64>,
    domain: Option<String>,
    vcpu: Option<u32>,
    old: Json,
    new: Json,
    why: Option<String>,
    cost: Option<String>,
    disturbs_traffic: Option<bool>,
    #[serde(skip_serializing_if = "is_default")]
    optional: bool,
    netns_id: Option<u64>,
    ifindex: Option<u32>,
}

fn need<T>(field: &mut Option<T>, key: &str) -> Result<T, String> {
    field.take().ok_or_else(|| format!("\"{key}\" is missing"))
}

fn need_name(
    field: &mut Option<String>,
    key: &str,
    is_valid: impl Fn(&str) -> bool,
) -> Result<String, String> {
    let name = need(field, key)?;
    match !name.is_empty() && !name.contains(char::is_control) && is_valid(&name) {
        true => Ok(name),
        false => Err(format!("{name:?} is no valid \"{key}\"")),
    }
}

/// To the kernel, an id of zero would mean dropsleuth itself.
fn need_id(field: &mut Option<u32>, key: &str) -> Result<u32, String> {
    match need(field, key)? {
        id @ 1..0x8000_0000 => Ok(id),
        id => Err(format!("{id} is no valid \"{key}\"")),
    }
}

fn is_device_name(name: &str) -> bool {
    let is_forbidden = |c: char| c == '/' || c == ':' || c.is_whitespace();
    name.len() < 16 && name != "." && name != ".." && !name.contains(is_forbidden)
}

fn unknown(name: &str) -> String {
    let likeness = |known: &&str| (strsim::sorensen_dice(known, name) * 1e3) as u32;
    let closest = Sysctl::names().chain(NAMES).max_by_key(likeness).unwrap_or_default();
    format!("{name:?} is no setting that a plan can change; the closest is {closest:?}")
}

fn to_json(value: &Value) -> Json {
    value.number().map_or_else(|| value.to_string().into(), Json::from)
}

fn take_value(field: &mut Json, key: &str, kind: Kind) -> Result<Value, String> {
    let json = field.take();
    let text = json.as_str().map_or_else(|| json.to_string(), str::to_owned);
    match json {
        Json::Null => Err(format!("\"{key}\" is missing")),
        _ => kind.parse(&text).ok_or_else(|| format!("\"{key}\" must be {kind}, not {json}")),
    }
}

impl Fields {
    fn new(setting: &Setting, old: &Value, new: &Value) -> Self {
        use DeviceKnob::*;
        let mut fields = Self {
            setting: setting.knob.name().to_owned(),
            netns: setting.netns.clone(),
            old: to_json(old),
            new: to_json(new),
            ..Self::default()
        };
        let f = &mut fields;
        match setting.knob.clone() {
            Knob::Sysctl(_) | Knob::Irqbalance => {}
            Knob::Device(device, Offload(name)) => {
                (f.device, f.feature) = (Some(device), Some(name))
            }
            Knob::Device(device, RpsCpus(queue) | RpsFlowCount(queue) | XpsCpus(queue)) => {
                (f.device, f.queue) = (Some(device), Some(queue));
            }
            Knob::Device(device, _) => f.device = Some(device),
            Knob::SocketBuffer { pid, socket } => (f.pid, f.socket) = (Some(pid), Some(socket)),
            Knob::IrqAffinity { irq, name } => (f.irq, f.irq_name) = (Some(irq), Some(name)),
            Knob::Governor { cpu } => f.cpu = Some(cpu),
            Knob::ThreadAffinity { process, tid } => {
                (f.pid, f.started, f.tid) = (Some(process.pid), Some(process.started), Some(tid));
            }
            Knob::ProcessAffinity(id) => (f.pid, f.started) = (Some(id.pid), Some(id.started)),
            Knob::VcpuPin { domain, vcpu } => (f.domain, f.vcpu) = (Some(domain), Some(vcpu)),
            Knob::EmulatorPin { domain } => f.domain = Some(domain),
        }
        fields
    }

    fn take_setting(&mut self) -> Result<Setting, String> {
        let name = std::mem::take(&mut self.setting).trim().to_ascii_lowercase();
        let knob = match name.replace('_', "-").as_str() {
            "" => return Err("\"setting\" is missing".to_owned()),
            "socket-buffer" => Knob::SocketBuffer {
                pid: need_id(&mut self.pid, "pid")?,
                socket: need(&mut self.socket, "socket")?,
            },
            "irq-affinity" => Knob::IrqAffinity {
                irq: need(&mut self.irq, "irq")?,
                name: need_name(&mut self.irq_name, "irq_name", |_| true)?,
            },
            "irqbalance" => Knob::Irqbalance,
            "governor" => Knob::Governor { cpu: need(&mut self.cpu, "cpu")? },
            "thread-affinity" => Knob::ThreadAffinity {
                process: self.take_process()?,
                tid: need_id(&mut self.tid, "tid")?,
            },
            "process-affinity" => Knob::ProcessAffinity(self.take_process()?),
            "vcpu-pin" => {
                Knob::VcpuPin { domain: self.take_domain()?, vcpu: need(&mut self.vcpu, "vcpu")? }
            }
            "emulator-pin" => Knob::EmulatorPin { domain: self.take_domain()? },
            other => match self.take_device_knob(other)? {
                Some(knob) => {
                    Knob::Device(need_name(&mut self.device, "device", is_device_name)?, knob)
                }
                None => Knob::Sysctl(Sysctl::named(&name).ok_or_else(|| unknown(&name))?),
            },
        };
        let stays_put = |path: &str| !path.split('/').any(|part| part == "..");
        let netns = match self.netns {
            None => None,
            Some(_) if !knob.is_in_namespace() => {
                return Err(format!("{name} belongs to the whole host, so it takes no \"netns\""));
            }
            Some(_) => Some(need_name(&mut self.netns, "netns", stays_put)?),
        };
        Ok(Setting { netns, knob })
    }

    fn take_device_knob(&mut self, name: &str) -> Result<Option<DeviceKnob>, String> {
        Ok(Some(match name {
            "txqueuelen" => DeviceKnob::Txqueuelen,
            "rx-ring" => DeviceKnob::RxRing,
            "tx-ring" => DeviceKnob::TxRing,
            "rx-channels" => DeviceKnob::Channels(Channel::Rx),
            "tx-channels" => DeviceKnob::Channels(Channel::Tx),
            "combined-channels" => DeviceKnob::Channels(Channel::Combined),
            "offload" => DeviceKnob::Offload(need_name(&mut self.feature, "feature", is_word)?),
            "rps-cpus" => DeviceKnob::RpsCpus(need(&mut self.queue, "queue")?),
            "rps-flow-count" => DeviceKnob::RpsFlowCount(need(&mut self.queue, "queue")?),
            "xps-cpus" => DeviceKnob::XpsCpus(need(&mut self.queue, "queue")?),
            _ => return Ok(None),
        }))
    }

    fn take_process(&mut self) -> Result<ProcessId, String> {
        let pid = need_id(&mut self.pid, "pid")?;
        Ok(ProcessId { pid, started: need(&mut self.started, "started")? })
    }

    fn take_domain(&mut self) -> Result<String, String> {
        need_name(&mut self.domain, "domain", |name| !name.starts_with('-') && !name.contains('/'))
    }

    /// A key that nothing took would be a wish that is silently ignored.
    fn refuse_the_rest(&self, setting: &Setting) -> Result<(), String> {
        let rest = serde_json::to_value(self).unwrap_or_default();
        let mut keys = rest.as_object().into_iter().flat_map(|rest| rest.keys());
        match keys.find(|key| !["setting", "old", "new"].contains(&key.as_str())) {
            Some(key) => Err(format!("{} takes no \"{key}\"", setting.knob.name())),
            None => Ok(()),
        }
    }
}

impl From<&Step> for Fields {
    fn from(step: &Step) -> Self {
        Self {
            cause: Some(step.cause.name().to_owned()),
            why: Some(step.why.clone()),
            cost: Some(step.cost.clone()),
            disturbs_traffic: Some(step.disturbs_traffic),
            optional: step.optional,
            ..Self::new(&step.setting, &step.old, &step.new)
        }
    }
}

impl TryFrom<Fields> for Step {
    type Error = String;

    fn try_from(mut fields: Fields) -> Result<Self, String> {
        let setting = fields.take_setting()?;
        let cause = need(&mut fields.cause, "cause")?.parse::<Cause>();
        let cause = cause.map_err(|error| error.to_string())?;
        let old = take_value(&mut fields.old, "old", setting.knob.kind().unbounded())?;
        let new = take_value(&mut fields.new, "new", setting.knob.kind())?;
        let mut step = Step::new(cause, setting, old, new, &fields.why.take().unwrap_or_default());
        step.cost = fields.cost.take().unwrap_or(step.cost);
        step.disturbs_traffic |= fields.disturbs_traffic.take().unwrap_or(false);
        step.optional = std::mem::take(&mut fields.optional);
        fields.refuse_the_rest(&step.setting).map(|()| step)
    }
}

impl From<&Entry> for Fields {
    fn from(entry: &Entry) -> Self {
        let Entry { setting, old, new, netns_id, ifindex } = entry;
        Self { netns_id: *netns_id, ifindex: *ifindex, ..Self::new(setting, old, new) }
    }
}

impl TryFrom<Fields> for Entry {
    type Error = String;

    fn try_from(mut fields: Fields) -> Result<Self, String> {
        let setting = fields.take_setting()?;
        let kind = setting.knob.kind().unbounded();
        Ok(Entry {
            old: take_value(&mut fields.old, "old", kind)?,
            new: take_value(&mut fields.new, "new", kind)?,
            netns_id: fields.netns_id,
            ifindex: fields.ifindex,
            setting,
        })
    }
}
