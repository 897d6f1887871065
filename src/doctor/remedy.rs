//! What can be wrong, and what to do about it on each system.

use serde::Serialize;

/// The cause of a finding. The JSON report gives its name, for programs to match.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
#[cfg_attr(not(feature = "ble"), allow(dead_code))]
pub enum Cause {
    BadSettings,
    UnknownVariable,
    FileNotRead,
    StateUnusable,
    StoreSetAside,
    Paused,
    GatewayUnreachable,
    GatewayEmpty,
    Demo,
    DiscoveryOff,
    MdnsOff,
    NotDialled,
    NoNetwork,
    NoAddress,
    InterfaceDown,
    InterfaceLeftOut,
    AddressAbsent,
    PortTaken,
    CannotJoin,
    CannotSend,
    NoEcho,
    AnnounceIgnored,
    NotListening,
    Unreachable,
    UnknownHost,
    NotADevice,
    NoHello,
    IdConflict,
    Hidden,
    NoDevice,
    BluetoothOff,
    NoAdapter,
    AdapterOff,
    NoBluetoothService,
    BluetoothDenied,
    NoPeripheral,
    ProxyDown,
    ProxyInUse,
    NeedsKey,
    WrongKey,
    NeverHeard,
    NoGrant,
    UnmatchedRule,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Os {
    Linux,
    Mac,
    Windows,
}

impl Os {
    pub const CURRENT: Self = if cfg!(target_os = "macos") {
        Self::Mac
    } else if cfg!(windows) {
        Self::Windows
    } else {
        Self::Linux
    };
}

impl Cause {
    #[allow(clippy::too_many_lines, reason = "it is one table, with a row for each cause")]
    pub(super) fn remedy(self, os: Os) -> &'static str {
        use {Cause::*, Os::*};
        match (self, os) {
            (BadSettings, _) => {
                "Only `pause` works until this is put right, and a gateway that is running keeps its earlier \
                 settings. Then run `doctor` again: with the settings unknown, it has sent nothing and has left \
                 Bluetooth alone."
            }
            (UnknownVariable, _) => "Check its spelling, or unset it.",
            (FileNotRead, _) => "If it is meant to be read, take the .txt off its name. Notepad adds that by itself.",
            (StoreSetAside, _) => {
                "A new one was begun with what could be read. Repeat any `ble add` or `ble forget` that is missing, \
                 check the disk, and delete the damaged file when you no longer want it."
            }
            (NeedsKey, _) => {
                "BTHome's key is the one that you set in the sensor's app or firmware. Xiaomi's is the bind key, \
                 which Xiaomi's cloud keeps for the account that paired the sensor. If the sensor is a neighbour's, \
                 `bmahs-mcp device forget ID` drops it."
            }
            (WrongKey, _) => "Check that it is this sensor's key. Pairing a sensor with its app again changes the key.",
            (NoGrant, _) => "If it is a neighbour's, or only to be read, nothing is wrong.",
            (NeverHeard, _) => {
                "Compare the address with those in `bmahs-mcp ble scan`. Some sensors speak only when something \
                 happens, so press its button during `bmahs-mcp doctor --seconds 30`."
            }
            (UnmatchedRule, _) => {
                "Compare it with the ids in `bmahs-mcp discover` and the actions in `bmahs-mcp ctl ID`. A setting \
                 for all devices must stand above the first [table] of the file. If the device is only switched \
                 off or out of range, nothing is wrong."
            }
            (StateUnusable, _) => {
                "Tokens, the audit trail and readings are kept there. Make it this user's and writable, or set \
                 BMAHS_STATE_DIR."
            }
            (Paused, _) => "Until `bmahs-mcp resume`, they can only read.",
            (GatewayUnreachable, _) => {
                "Check that `bmahs-mcp http` runs there, with `--host` if that is another machine. The token goes in \
                 BMAHS_GATEWAY_TOKEN, and a certificate of your own in BMAHS_GATEWAY_CA."
            }
            (GatewayEmpty, _) => "Run `bmahs-mcp doctor` on its machine, and `bmahs-mcp token list` for your rights.",
            (Demo, _) => "Leave out --demo to look at the real network and radio.",
            (DiscoveryOff, _) => "Unset BMAHS_DISCOVERY, or `discovery` in the file, to find devices by themselves.",
            (MdnsOff, _) => "Unset BMAHS_BONJOUR_BROWSE, or `bonjour_browse` in the file, to use it.",
            (NotDialled, _) => "With discovery off the doctor sends nothing unasked. Add --dial.",
            (NoNetwork, Linux) => {
                "Connect to the devices' network; `ip address` shows each interface. A container needs the host's \
                 network: `--network host`."
            }
            (NoNetwork, Mac) => "Connect to the devices' network, under Network in System Settings.",
            (NoNetwork, Windows) => "Connect to the devices' network; `ipconfig` shows each adapter.",
            (NoAddress, _) => "DHCP has probably not answered. Check the router, and connect again.",
            (InterfaceDown, Linux) => {
                "If your devices are there, plug in its cable or join its Wi-Fi, and run `sudo ip link set NAME up`."
            }
            (InterfaceDown, _) => "If your devices are there, enable it, and plug in its cable or join its Wi-Fi.",
            (InterfaceLeftOut, _) => {
                "If your devices are there, put its IPv4 address in BMAHS_MCAST_IF_V4 with any others that you need. \
                 Most VPNs carry no multicast: name such devices in BMAHS_STATIC_DEVICES."
            }
            (AddressAbsent, _) => "DHCP may have changed it. Correct BMAHS_MCAST_IF_V4, or unset it to use every LAN.",
            (PortTaken, Linux) => "Another program keeps the port to itself. `sudo ss -ulpn` names it.",
            (PortTaken, Mac) => "Another program keeps the port to itself. `sudo lsof -nP -iUDP` names it.",
            (PortTaken, Windows) => "Another program keeps the port to itself. `netstat -ano -p udp` gives its PID.",
            (CannotJoin, Linux) => {
                "The interface or a sandbox allows no multicast, or `sysctl net.ipv4.igmp_max_memberships` is too \
                 low. Devices in BMAHS_STATIC_DEVICES need none."
            }
            (CannotJoin, _) => "The interface allows no multicast. Devices in BMAHS_STATIC_DEVICES need none.",
            (CannotSend, Linux) => {
                "A firewall or a VPN stops it. Allow outgoing UDP to port 5354: `sudo ufw allow out 5354/udp`."
            }
            (CannotSend, Mac) => {
                "Allow the app that started this program under Privacy & Security > Local Network in System \
                 Settings. Or run `bmahs-mcp http` in Terminal, which needs no permission, and point the app at it \
                 with `bmahs-mcp setup CLIENT --gateway http://127.0.0.1:9530`."
            }
            (CannotSend, Windows) => "A firewall or a VPN stops it. Allow outgoing UDP to port 5354.",
            (NoEcho, Linux) => {
                "A firewall drops it. Let UDP 5354 and 5353 in: `sudo ufw allow 5353:5354/udp`, or \
                 `sudo firewall-cmd --permanent --add-port=5353-5354/udp && sudo firewall-cmd --reload`."
            }
            (NoEcho, Mac) => {
                "Allow bmahs-mcp under Network > Firewall > Options in System Settings, and the app that started it \
                 under Privacy & Security > Local Network."
            }
            (NoEcho, Windows) => {
                "Make this a private network, and run as administrator: `netsh advfirewall firewall add rule \
                 name=bmahs-mcp dir=in action=allow protocol=UDP localport=5353,5354 profile=private`."
            }
            (AnnounceIgnored, _) => {
                "It must announce its own address on this network, in BMAHS 1.x. Correct its settings or firmware, \
                 or name it in BMAHS_STATIC_DEVICES."
            }
            (NotListening, _) => "Start the device's service, or correct the port.",
            (Unreachable, Mac) => {
                "Check that it is on and still has that address, and that the app that started this program is \
                 allowed under Privacy & Security > Local Network in System Settings."
            }
            (Unreachable, _) => {
                "Check that it is on and still has that address, and that no firewall or guest network is between you."
            }
            (UnknownHost, Linux) => "Correct the name, or give an IP address. Names in .local need Avahi.",
            (UnknownHost, _) => "Correct the name, or give an IP address.",
            (NotADevice, _) => {
                "Check the port. If it is right, `bmahs-mcp check ADDRESS` says how the device breaks the protocol."
            }
            (NoHello, _) => {
                "Its announces get here, so look at the TCP port that they name: a firewall on the device, or a \
                 container's private address. `bmahs-mcp check ID` says more."
            }
            (IdConflict, _) => "Give one of them another id. Until then the first keeps it.",
            (Hidden, _) => "If that is not meant, change `tool_allow`, `tool_deny` or the device's own table.",
            (NoDevice, Linux) => {
                "Check that a device is on, and on one of this machine's networks. Guest Wi-Fi, client isolation, \
                 VLANs, WSL's NAT and a container without `--network host` all stop multicast; name the device in \
                 BMAHS_STATIC_DEVICES instead. `bmahs-mcp simulate` on another machine tests the network."
            }
            (NoDevice, Mac) => {
                "Check that a device is on, and on one of this machine's networks. Guest Wi-Fi, client isolation and \
                 VLANs stop multicast, and so does the firewall under Network in System Settings; name the device in \
                 BMAHS_STATIC_DEVICES instead. `bmahs-mcp simulate` on another machine tests the network."
            }
            (NoDevice, Windows) => {
                "Check that a device is on, and on one of this machine's networks. That must be a private network, \
                 with bmahs-mcp allowed through Windows Defender Firewall. Guest Wi-Fi, client isolation and VLANs \
                 stop multicast; name the device in BMAHS_STATIC_DEVICES instead."
            }
            (BluetoothOff, _) => "Unset BMAHS_BLE, or `radio` under [ble] in the file, to use it.",
            (NoAdapter, Linux) => {
                "For Bluetooth devices, plug in an adapter. `bluetoothctl list` shows those that BMAHS_BLE_ADAPTER \
                 may name."
            }
            (NoAdapter, _) => "For Bluetooth devices, plug in an adapter, and check BMAHS_BLE_ADAPTER if it is set.",
            (AdapterOff, Linux) => "Run `rfkill unblock bluetooth && bluetoothctl power on`.",
            (AdapterOff, Mac) => "Switch it on under Bluetooth in System Settings.",
            (AdapterOff, Windows) => "Switch it on under Bluetooth & devices in Settings.",
            (NoBluetoothService, Linux) => {
                "For Bluetooth devices, install BlueZ and run `sudo systemctl enable --now bluetooth`. A container \
                 needs the host's /run/dbus."
            }
            (NoBluetoothService, Mac) => "Switch Bluetooth off and on in System Settings.",
            (NoBluetoothService, Windows) => "Start the Bluetooth Support Service in services.msc.",
            (BluetoothDenied, Linux) => {
                "Run `sudo usermod -aG bluetooth USER`, and log in again. In a container, AppArmor may keep D-Bus out."
            }
            (BluetoothDenied, Mac) => {
                "Allow the app that started this program under Privacy & Security > Bluetooth in System Settings. \
                 If it is not listed, run `bmahs-mcp http` in Terminal, and point the app at it with \
                 `bmahs-mcp setup CLIENT --gateway http://127.0.0.1:9530`."
            }
            (BluetoothDenied, Windows) => "Let apps use it under Privacy & security > Other devices in Settings.",
            (ProxyDown, _) => {
                "`bmahs-mcp ble proxy list` shows the proxies on the network. To give one a new address or key, run \
                 `bmahs-mcp ble proxy add ADDRESS` again, or correct the settings if they name it."
            }
            (ProxyInUse, _) => "If that is the gateway that you use, nothing is wrong.",
            (NoPeripheral, _) => {
                "Wake the peripheral, move it closer, and close its maker's app: most stop advertising while \
                 connected. Some advertise only once a minute, so try `bmahs-mcp ble scan --timeout 60`."
            }
        }
    }
}
