//! A bridge on the simulated radio, and peripherals for it. The tests of the workbench use these too.

pub use std::{collections::BTreeMap, path::Path, sync::Arc, time::Duration};

pub use bmahs_ble::{
    Bridge, Settings,
    guard::Grant,
    radio::{
        Properties, Sighting,
        sim::{Peripheral, Sim},
    },
};
pub use bmahs_ble_decode::{Address, Advertisement, profile::Profile, uuid16};
pub use bmahs_ble_workbench::Workbench;
pub use bmahs_device::{
    Context, Failure, Host,
    protocol::{DeviceId, Event},
};
pub use bmahs_source::{ContextExt, Hosted, Listing, Provider, Roster};
pub use parking_lot::Mutex;
pub use serde_json::Value;
pub use tokio::{sync::broadcast::Receiver, time::sleep};
pub use uuid::Uuid;

pub const READ: u8 = Properties::READ;
pub const WRITE: u8 = Properties::WRITE;
pub const NOTIFY: u8 = Properties::NOTIFY;
pub const BTHOME: Uuid = uuid16(0xfcd2);
pub const TEMPERATURE: Uuid = uuid16(0x2a6e);
pub const SWITCH: Uuid = uuid16(0xaa01);
pub const TIMER: Uuid = uuid16(0xaa02);

pub const PLUG: &str = include_str!("../../../ble-decode/tests/plug.md");

/// A bridge, with what a gateway would keep of it.
pub struct Bench {
    pub sim: Sim,
    pub bridge: Bridge,
    pub listed: Arc<Listed>,
}

/// The roster, and each device's events from the moment when it was listed.
#[derive(Default)]
pub struct Listed(pub Mutex<BTreeMap<String, (Hosted, Listing)>>, pub Mutex<BTreeMap<String, Receiver<Event>>>);

impl Bench {
    pub async fn new(peripherals: impl IntoIterator<Item = Peripheral>, settings: Settings) -> Self {
        let sim = Sim::default();
        for peripheral in peripherals {
            sim.add(peripheral);
        }
        Self::on(sim, settings).await
    }

    pub async fn on(sim: Sim, settings: Settings) -> Self {
        let bridge = Bridge::on_runtime(Arc::new(sim.clone()), settings, tokio::runtime::Handle::current());
        Self::start(sim, bridge.with_adapter(Workbench::default())).await
    }

    pub async fn start(sim: Sim, bridge: Bridge) -> Self {
        let listed = Arc::new(Listed::default());
        bridge.start(listed.clone());
        bridge.ready().await;
        Self { sim, bridge, listed }
    }

    /// The ids of the peripherals on the roster.
    pub fn ids(&self) -> Vec<String> {
        self.listed.0.lock().keys().filter(|id| *id != "ble").cloned().collect()
    }

    pub fn host(&self, id: &str) -> Arc<Host> {
        self.hosted(id).host
    }

    pub fn hosted(&self, id: &str) -> Hosted {
        self.listed.0.lock().get(id).unwrap_or_else(|| panic!("{id} is not on the roster")).0.clone()
    }

    pub fn actions(&self, number: u16) -> Vec<String> {
        let hello = self.host(&id(number)).hello();
        let names = hello.operations.iter().map(|operation| operation.name.clone());
        names.filter(|name| !bmahs_device::protocol::common::contains(name)).collect()
    }

    pub async fn call(&self, id: &str, action: &str, args: Value) -> Result<Value, Failure> {
        let mut context = Context::new("test", Duration::from_secs(30));
        context.scope_mut().is_operator = true;
        self.host(id).call(action, args.as_object().unwrap(), None, context).await.outcome.map(Value::Object)
    }

    pub async fn read(&self, number: u16) -> Result<Value, Failure> {
        self.call(&id(number), "read", serde_json::json!({})).await
    }

    pub fn with<T>(&self, number: u16, action: impl FnOnce(&mut Peripheral) -> T) -> T {
        self.sim.with(address(number), action)
    }
}

impl Roster for Listed {
    fn add(&self, hosted: Hosted, listing: Listing) {
        let id = hosted.host.hello().id().to_string();
        self.1.lock().insert(id.clone(), hosted.host.events());
        self.0.lock().insert(id, (hosted, listing));
    }

    fn remove(&self, id: &DeviceId) {
        self.0.lock().remove(&**id);
    }
}

pub fn address(number: u16) -> Address {
    let [high, low] = number.to_be_bytes();
    Address::Mac([0xc2, 0, 0, 0, high, low])
}

pub fn id(number: u16) -> String {
    address(number).device_id()
}

pub fn bthome(number: u16, packet: &[u8]) -> Sighting {
    Sighting::new(
        address(number),
        Advertisement { service_data: [(BTHOME, packet.into())].into(), ..Default::default() },
    )
}

/// Advertises 25.06 °C.
pub fn thermometer(number: u16) -> Peripheral {
    Peripheral::new(address(number), &format!("Thermometer {number}")).service_data(BTHOME, &[0x40, 0x02, 0xca, 0x09])
}

/// Gives 21.5 °C over a link.
pub fn station(number: u16) -> Peripheral {
    Peripheral::new(address(number), &format!("Station {number}")).advertised_service(uuid16(0x181a)).characteristic(
        TEMPERATURE,
        READ | NOTIFY,
        &2150i16.to_le_bytes(),
    )
}

pub fn plug(number: u16) -> Peripheral {
    Peripheral::new(address(number), &format!("Plug {number}"))
        .advertised_service(uuid16(0xaa00))
        .characteristic(SWITCH, READ | WRITE | NOTIFY, &[0])
        .characteristic(TIMER, WRITE, &[])
}

/// Knows the plug's profile, and lets these peripherals be written to.
pub fn granting(numbers: &[u16]) -> Settings {
    let profiles = [bmahs_ble::profile::parse(Path::new("plug.md"), PLUG).unwrap()].into_iter().collect();
    let mut settings = Settings { profiles, ..Settings::default() };
    for number in numbers {
        settings.guard.writes.grant(address(*number), Grant::Whole);
    }
    settings
}

pub async fn pass(seconds: u64) {
    sleep(Duration::from_secs(seconds)).await;
}

pub async fn until(what: &str, condition: impl Fn() -> bool) {
    let waiting = async {
        while !condition() {
            sleep(Duration::from_millis(10)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), waiting)
        .await
        .unwrap_or_else(|_| panic!("gave up waiting until {what}"));
}
