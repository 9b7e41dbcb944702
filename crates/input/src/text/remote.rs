//! Commands that run their tool somewhere else: ssh, `kubectl exec`, pdsh and the like.

const FAN_OUTS: &[&str] = &["ansible", "ansible-playbook", "clush", "dsh", "pdsh"];
const RUNTIMES: &[&str] =
    &["crictl", "docker", "docker-compose", "incus", "lxc", "nerdctl", "podman"];
/// The options that take a value, by their letter and by their long name.
const SSH_OPTIONS: (&str, &[&str]) = ("BbcDEeFIiJLlmOoPpQRSWw", &[]);
const KUBECTL_OPTIONS: (&str, &[&str]) =
    ("cfns", &["container", "namespace", "context", "kubeconfig", "image", "profile"]);
const RUNTIME_OPTIONS: (&str, &[&str]) = ("euw", &["env", "env-file", "user", "workdir", "index"]);

#[derive(Debug, Clone, PartialEq)]
pub enum Remote {
    /// One command on this host.
    Once(String),
    /// A shell on this host, to which the next commands go.
    Login(String),
    /// Several hosts; their names, if a loop lists them.
    Several(Vec<String>),
}

impl Remote {
    pub fn of(words: &[&str]) -> Option<Self> {
        let (at, options) = words.iter().enumerate().find_map(|(at, word)| {
            let follows = |tools: &[&str]| words[..at].iter().any(|word| tools.contains(word));
            match *word {
                "ssh" if at == 0 || !follows(&["grep", "egrep"]) => Some((at, Some(SSH_OPTIONS))),
                "exec" | "rsh" | "debug" if follows(&["kubectl", "oc", "k"]) => {
                    Some((at, Some(KUBECTL_OPTIONS)))
                }
                "exec" if follows(RUNTIMES) => Some((at, Some(RUNTIME_OPTIONS))),
                _ => FAN_OUTS.contains(word).then_some((at, None)),
            }
        })?;
        let Some((letters, names)) = options else { return Some(Self::Several(Vec::new())) };
        let mut rest = words[at + 1..].iter().copied();
        let target = loop {
            let word = rest.next()?;
            let takes_value = match (word.strip_prefix("--"), word.strip_prefix('-')) {
                (Some(name), _) => names.contains(&name),
                (_, Some(flags)) => {
                    flags.find(|c| letters.contains(c)).is_some_and(|at| at + 1 == flags.len())
                }
                _ => break word,
            };
            if takes_value {
                rest.next();
            }
        };
        if target.contains(['$', '{']) {
            let listed = words[..at].iter().skip_while(|word| **word != "in").skip(1);
            let listed = listed.take_while(|word| **word != "do");
            let is_plain = listed.clone().all(|word| !word.contains(['$', '{', '`', '*']));
            let name = |word: &&str| target_name(word).to_owned();
            return Some(Self::Several(listed.filter(|_| is_plain).map(name).collect()));
        }
        let host = target_name(target).to_owned();
        let is_shell = |word: &str| word.starts_with('-') || word.ends_with("sh");
        Some(if rest.all(is_shell) { Self::Login(host) } else { Self::Once(host) })
    }
}

/// Of `root@hv1` and `pod/web-0`.
fn target_name(target: &str) -> &str {
    target.rsplit(['@', '/']).next().unwrap_or(target)
}
