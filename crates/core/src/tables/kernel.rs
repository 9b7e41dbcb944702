//! Which kernel a host runs, as far as its release string tells.

use crate::model::Host;

pub type Version = (u32, u32, u32);

/// Distributions number their builds apart from upstream, and backport fixes without saying so.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kernel {
    /// kernel.org, or a distribution that follows its stable releases, as Debian does.
    Stable(Version),
    /// Debian without `uname -v`, and others whose stable release is not known.
    Series(u32, u32),
    /// Ubuntu's generic kernel: the series, and the number after the dash.
    Ubuntu((u32, u32), u32),
    /// RHEL and its rebuilds: the major release, and the number after the dash.
    Enterprise(u32, u32),
}

impl Kernel {
    pub fn of(host: &Host) -> Option<Self> {
        let release = host.kernel.as_deref()?;
        let (major, minor, patch) = version(release)?;
        let suffix = release.split_once('-').map_or("", |(_, suffix)| suffix);
        let build = leading_number(suffix);
        let enterprise = suffix.split_once(".el").and_then(|(_, rest)| leading_number(rest));
        let is_own_build = suffix.contains("elrepo") || suffix.contains("uek");
        let debian =
            host.kernel_build.as_deref().and_then(|text| version(text.split_once("Debian ")?.1));
        Some(match (enterprise, build, debian) {
            (Some(release), Some(build), _) if !is_own_build => Kernel::Enterprise(release, build),
            (_, _, Some(version)) if (version.0, version.1) == (major, minor) => {
                Kernel::Stable(version)
            }
            (_, Some(build), _)
                if patch == 0
                    && (suffix.ends_with("generic") || suffix.ends_with("lowlatency")) =>
            {
                Kernel::Ubuntu((major, minor), build)
            }
            (_, Some(_), _) if patch == 0 || suffix.ends_with("default") => {
                Kernel::Series(major, minor)
            }
            _ => Kernel::Stable((major, minor, patch)),
        })
    }
}

fn leading_number(text: &str) -> Option<u32> {
    text.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
}

pub fn version(text: &str) -> Option<Version> {
    let mut parts = text.split(['-', ' ']).next()?.split('.').map(leading_number);
    Some((parts.next()??, parts.next()??, parts.next().flatten().unwrap_or(0)))
}
