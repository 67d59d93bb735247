# Run in the guest by the built-in busybox, once the flavor's driver image is mounted, and before the command.
set -e
driver=/run/weft/driver
release=$(uname -r)

# PATH and LD_LIBRARY_PATH name these folders too, but a login shell or a setuid program loses those.
for tool in $driver/bin/*; do
  link=/usr/local/bin/${tool##*/}
  if [ -e "$tool" ] && [ ! -e "$link" ]; then mkdir -p /usr/local/bin && ln -sf "$tool" "$link"; fi
done
if [ -d $driver/lib ] && [ -d /etc/ld.so.conf.d ] && [ -x /sbin/ldconfig ]; then
  echo $driver/lib >/etc/ld.so.conf.d/00-weft-driver.conf
  /sbin/ldconfig -X
fi

# Each container of a pod has a root of its own, and needs no more than that.
if [ "$0" = container ]; then exit; fi

if [ -d $driver/firmware ]; then printf %s $driver/firmware >/sys/module/firmware_class/parameters/path; fi

if [ -f $driver/modules/load ]; then
  if [ ! -d "$driver/modules/$release" ]; then
    echo "weft: the driver image has no modules for this kernel, $release; it has:" $(ls $driver/modules | grep -vx load)
    exit 1
  fi
  while read -r name parameters || [ -n "$name" ]; do
    case $name in '' | '#'*) continue ;; esac
    insmod "$driver/modules/$release/$name.ko" $parameters
  done <$driver/modules/load
fi

if [ -f $driver/start ]; then
  export PATH=$driver/bin LD_LIBRARY_PATH=$driver/lib
  . $driver/start
fi
