//! Holds a check to the operator's settings, pause and policy, and records it in the audit trail.

use std::{io, net::SocketAddr, sync::Arc};

use bmahs_check::{FinishedCall, Network, Oversight};
use bmahs_device::lan::Lan;
use bmahs_gateway::{
    audit::{self, Audit},
    config::{Config, LiveConfig},
    discovery,
    pause::Pause,
    policy::{OwnNames, Policy, Rights},
};
use bmahs_protocol::{Address, Hello, Operation, secrets::Secrets};
use mdns_sd::{ResolvedService, ServiceDaemon};
use tokio::sync::watch;

pub struct OperatorSettings {
    config: Config,
    policy: Policy,
    audit: Option<Arc<Audit>>,
}

impl OperatorSettings {
    pub fn new(config: Config, mut live: LiveConfig) -> io::Result<Arc<Self>> {
        live.load_stored(&config)?;
        let audit = if config.audit { Some(Audit::new(&config, live.devices.peripheral_ids())?) } else { None };
        let (_, settings) = watch::channel(Arc::new(live));
        let policy = Policy::new(settings, OwnNames::default(), Rights::default());
        Ok(Arc::new(Self { config, policy, audit }))
    }

    pub fn check_config(self: &Arc<Self>) -> bmahs_check::CheckConfig {
        bmahs_check::CheckConfig {
            discovery: self.config.discovery,
            bonjour_browse: self.config.bonjour_browse,
            mcast_if_v4: self.config.mcast_if_v4.clone(),
            static_devices: self.policy.settings().static_devices.clone(),
            max_lease: self.config.max_lease,
            call_timeout: self.config.call_timeout,
            network: self.clone(),
            oversight: self.clone(),
        }
    }

    /// Waits until every record is in the audit trail.
    pub async fn close(&self) {
        if let Some(audit) = &self.audit {
            audit.close().await;
        }
    }

    /// Returns the policy for this device. It is in no registry, so rules that go by name have to be told its name.
    fn policy_for(&self, hello: &Hello) -> Policy {
        self.policy.for_device_named(&hello.identity.name)
    }
}

impl Network for OperatorSettings {
    fn announced(&self, lan: &Lan, claimed: SocketAddr, from: SocketAddr) -> Option<Address> {
        discovery::announced(lan, claimed, from)
    }

    fn resolved(&self, lan: &Lan, service: &ResolvedService) -> Vec<Address> {
        discovery::mdns::addresses(service, lan)
    }

    fn browser(&self) -> mdns_sd::Result<ServiceDaemon> {
        discovery::mdns::daemon(&self.config)
    }
}

impl Oversight for OperatorSettings {
    fn is_paused(&self) -> bool {
        Pause::new(&self.config).is_on()
    }

    fn allows(&self, hello: &Hello, action: &str) -> bool {
        self.policy_for(hello).permits_unasked(hello.id(), action)
    }

    fn offers(&self, hello: &Hello, action: &str) -> bool {
        self.policy_for(hello).offers(hello, action)
    }

    fn is_read_only(&self, hello: &Hello, operation: &Operation) -> bool {
        self.policy_for(hello).is_read_only(hello.id(), operation)
    }

    fn record(&self, call: FinishedCall<'_>) {
        let Some(audit) = &self.audit else { return };
        let FinishedCall { agent, device, action, args, outcome, took } = call;
        let call =
            audit::Call { owner: agent, actor: None, device, action, args: args.clone(), secrets: Secrets::default() };
        audit.record(call, &outcome, took);
    }
}
