import type { VNode } from 'preact';
import type { MicroVM } from '../../resources/microvm.js';
import type { GpuSeat, HostOccupancy } from '../../resources/occupancy.js';
import { usePolled } from '../data/polled.js';
import { linkToWorkload } from '../data/route.js';
import { Dialog } from '../parts/dialog.js';
import { sizeText } from '../parts/format.js';
import { Badge, Facts } from '../parts/pieces.js';
import { Empty, Loaded } from '../parts/states.js';
import { type Row, Table } from '../parts/table.js';
import { conditionOf } from './host-map.js';

function seatRow({ address, type, card, state, problem, holder }: GpuSeat): Row {
  const name = holder && `${holder.project}/${holder.name}`;
  return {
    Address: address,
    Type: type,
    'Slice of': card,
    State: <Badge state={state.replaceAll('-', ' ')} />,
    'Held by': holder?.leftOver
      ? `${name}, left over`
      : holder && <a href={linkToWorkload('MicroVM', holder.project, holder.name)}>{name}</a>,
    For: holder?.owner,
    Problem: problem,
  };
}

function guestRow({ project, name, spec, status }: MicroVM): Row {
  return {
    MicroVM: (
      <a href={linkToWorkload('MicroVM', project, name)}>
        {project}/{name}
      </a>
    ),
    Phase: <Badge state={status.phase} />,
    Flavor: spec.flavor,
    For: status.owner,
  };
}

export function HostDetails({ host, onClose }: { host: HostOccupancy; onClose(): void }): VNode {
  const { name, az, rack, used, capacity, gpus } = host;
  const guests = usePolled<{ items: MicroVM[] }>(`/api/v1/hosts/${name}/microvms`, 2000);
  return (
    <Dialog title={`Host ${name}`} wide onClose={onClose}>
      <button type="button" class="close" onClick={onClose}>
        Close
      </button>
      <Facts
        of={{
          State: <Badge state={conditionOf(host)} />,
          Hold: host.hold,
          AZ: az,
          Rack: rack,
          vCPU: `${used.vcpu} of ${capacity.vcpu}`,
          RAM: `${sizeText(used.ramBytes)} of ${sizeText(capacity.ramBytes)}`,
        }}
      />
      {gpus.length > 0 && (
        <Table label="GPUs" items={gpus} keyOf={({ address }) => address} rowOf={seatRow} pageSize={16} />
      )}
      <Loaded what="its microVMs" reading={guests}>
        {({ items }) =>
          items.length === 0 ? (
            <Empty>It has no microVMs.</Empty>
          ) : (
            <Table
              label="MicroVMs"
              items={items}
              keyOf={(vm) => `${vm.project}/${vm.name}`}
              rowOf={guestRow}
              pageSize={10}
            />
          )
        }
      </Loaded>
    </Dialog>
  );
}
